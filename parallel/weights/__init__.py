"""Weights as a budget: keep on the device what fits, and fetch the rest from peers or from the host."""
