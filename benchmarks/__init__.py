"""Chervil's benchmarks. Run `python -m benchmarks --help` in the checkout."""
