"""What shardfmt knows of other libraries' tensors, models and optimizers."""
