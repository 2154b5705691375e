"""What both sides run, and the descriptions that cross between them."""
