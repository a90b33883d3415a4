"""The restore's runner, what a step is, and the backup."""

# In the order in which they run. A new step is a module of bootstrap.steps, and its name in this list.
STEPS: tuple[str, ...] = ("host", "stack", "weights", "calibrate", "prepare", "engines", "prove")
