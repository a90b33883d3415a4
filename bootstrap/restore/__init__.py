"""The restore's runner, and what a step is."""
