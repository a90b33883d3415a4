"""Fused kernels for all that lies between a block's GEMMs."""
