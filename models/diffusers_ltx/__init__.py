"""LTX on diffusers' modules."""
