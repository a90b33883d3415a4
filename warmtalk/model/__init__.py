"""The model's maths in plain PyTorch: the diffusion transformer (DiT), the VAE and the three encoders."""
