"""Make one video on all of your GPUs."""
