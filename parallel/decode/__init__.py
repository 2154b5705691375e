"""Decoding one video on several workers."""
