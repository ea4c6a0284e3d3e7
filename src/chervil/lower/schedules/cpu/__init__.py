"""The schedules for CPUs. `dispatch.py` says which operator gets which."""
