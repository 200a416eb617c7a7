"""Checkpoints of `torch.distributed.checkpoint` (DCP)."""
