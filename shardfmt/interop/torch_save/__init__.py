"""Files of `torch.save`, read and written with no torch and without running a pickle."""
