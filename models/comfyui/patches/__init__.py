"""Other packs' patches of a network, on their way to the workers and running there."""
