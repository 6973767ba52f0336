"""Optional inputs, outputs and attributes, written in the form that the parser reads."""
