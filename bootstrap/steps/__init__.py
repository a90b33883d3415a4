"""The restore's steps. Each is a module with `check` and `run`; its gpu.py, if any, runs in a child process."""
