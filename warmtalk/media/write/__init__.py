"""Writing the MP4."""
