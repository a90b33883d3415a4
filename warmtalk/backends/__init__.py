"""Ways to run the DiT's blocks, and the attention kernels that any of them can use."""
