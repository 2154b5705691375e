"""Worker processes. The caller's side and the worker's side share only `protocol`."""
