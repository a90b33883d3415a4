"""Our self-attention for Hopper GPUs."""
