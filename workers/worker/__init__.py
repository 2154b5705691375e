"""What runs in a worker process: its loop, its models, and cancellation."""
