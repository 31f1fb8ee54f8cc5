"""Speed and memory. Run `python -m benchmarks --device cpu` (or `cuda`) from a clone."""
