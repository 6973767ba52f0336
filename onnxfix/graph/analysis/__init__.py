"""What can be proved of a tensor's values, and patterns of nodes."""
