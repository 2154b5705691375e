"""Benchmarks: each compares workers with one process, within one run."""
