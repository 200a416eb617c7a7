"""DeepSpeed's checkpoints: ZeRO 0 to 3, tensor and pipeline parallelism, experts, and the universal form."""
