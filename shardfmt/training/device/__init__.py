"""Moves bytes between storage and tensors that are not plain memory: on a device, strided or cast."""
