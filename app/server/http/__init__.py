"""The HTTP API: the only part of the server that imports FastAPI."""
