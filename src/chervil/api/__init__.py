"""The public classes and functions, as a thin layer over `runtime/` and `eager/`."""
