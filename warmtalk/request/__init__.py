"""What a user asks for, and its check. Nothing here imports torch."""
