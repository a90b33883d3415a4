"""What `warmtalk bench` measures. It needs torch, Triton and transformers, and no media library."""
