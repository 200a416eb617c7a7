"""Folders in which each rank has saved its own FSDP shards with `torch.save`."""
