"""The published files, LoRAs, stand-ins, and what a restore derived from them."""
