"""What runs in the calling process: executors, handles on workers and models, deadlines and clusters."""
