"""Tensors and process groups. Nothing here knows a model or ComfyUI."""
