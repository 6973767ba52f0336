"""Loading, checking and saving model files."""
