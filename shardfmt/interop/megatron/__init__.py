"""Megatron's checkpoints: the format `torch_dist`, and the legacy format with a folder for each rank."""
