"""Settings, the profile, limits and the workspace's paths. Nothing here imports torch."""
