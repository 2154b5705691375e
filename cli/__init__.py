"""The splitreel command."""
