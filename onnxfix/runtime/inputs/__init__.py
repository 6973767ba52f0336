"""What a model is run on: the user's samples, generated values, sizes and the profile."""
