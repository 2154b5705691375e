"""Weights that a worker does not keep whole: shards and streams."""
