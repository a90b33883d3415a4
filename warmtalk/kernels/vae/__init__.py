"""Kernels for the VAE's convolutions, and for the colour correction of its frames."""
