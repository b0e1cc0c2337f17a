"""Each module here is one benchmark, found by its file name.

A module has a function for each system that it measures, named `dsec`, `docker` or `bubblewrap`. The function
takes a `Bench` and yields `Figure`s. Figures with the same `measure` share rows and are compared with Docker's.
"""
