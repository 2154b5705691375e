"""Per model: how it loads, what is split and where it is gathered."""
