"""LTX on ComfyUI's own modules."""
