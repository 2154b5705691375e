"""ComfyUI nodes, proxies and routes. They run in ComfyUI's process."""
