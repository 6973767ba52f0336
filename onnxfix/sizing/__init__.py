"""Which sizes a model takes, worked out from its graph without running it."""
