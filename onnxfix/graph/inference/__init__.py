"""Types and symbolic shapes, inferred from the model's inputs."""
