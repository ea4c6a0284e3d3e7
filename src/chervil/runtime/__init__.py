"""The runtime. `model.py` ties its stages together: `request/`, `compile/`, `cache/` and `run/`, in import order."""
