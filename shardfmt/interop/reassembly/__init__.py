"""What the readers of DeepSpeed and Megatron share: whole, named tensors from flat, unnamed shards."""
