"""MAGI-2: preview, refiner and decoders."""
