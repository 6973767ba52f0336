"""Finding TensorRT, and planning, building and running its engines."""
