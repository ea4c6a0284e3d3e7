"""The schedules for GPUs, and the one for fragment shaders. `dispatch.py` says which operator gets which."""
