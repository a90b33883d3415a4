"""The restore's steps. Each is a module with `check` and `run`; its gpu.py, if any, runs in a child process."""

# In the order in which they run. A new step is a module here, and its name in this list.
STEPS: tuple[str, ...] = ("host", "stack", "weights", "calibrate", "prepare", "engines", "prove")
