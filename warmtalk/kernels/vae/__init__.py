"""Triton kernels for the VAE's convolutions."""
