"""Computing in one element type what the model has in another."""
