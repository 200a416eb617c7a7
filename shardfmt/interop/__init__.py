"""nanotron, DCP, Hugging Face and `torch.save` files, to and from the catalogue."""
