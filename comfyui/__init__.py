"""Stock graphs: ComfyUI's own models and VAEs, run on the workers."""
