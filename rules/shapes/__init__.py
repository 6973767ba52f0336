"""The sizes and inputs that a model takes. These run before all other rules."""
