"""Exchanges decide who holds which tokens and heads; kernels compute on what a rank holds."""
