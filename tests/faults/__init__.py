"""The seeded fault test: see docs/faults.md."""
