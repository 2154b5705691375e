"""Decoding on the workers, for every VAE."""
