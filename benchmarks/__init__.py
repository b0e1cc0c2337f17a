"""Benchmarks of dsec beside other sandboxes. Each file in `measures` is one benchmark."""
