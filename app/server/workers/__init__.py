"""The processes that render jobs, on this machine or on a Ray cluster."""
