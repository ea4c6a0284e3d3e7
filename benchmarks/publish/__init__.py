"""What is made of results.json. `python -m benchmarks.publish` writes it."""
