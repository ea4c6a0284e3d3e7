"""The models that the benchmarks run. `python -m benchmarks.models FOLDER` makes their files."""
