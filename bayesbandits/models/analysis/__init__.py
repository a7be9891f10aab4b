"""All that reads a traced NumPyro function."""
