"""What the original computes, on which inputs, and how noisy that is."""
