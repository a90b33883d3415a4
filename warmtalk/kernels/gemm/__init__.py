"""FP8 GEMMs with a scale for each token and each output channel, and their epilogues."""
