"""Pure functions on API prompts: what goes through a launcher, what does not, and how to rewire."""
