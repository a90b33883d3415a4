"""The restore's steps. Each has `check` and `run`; its gpu.py, if any, runs in a child process."""
