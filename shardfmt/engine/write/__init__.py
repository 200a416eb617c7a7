"""Writes a checkpoint from several ranks: local plans, the global plan, data files and the commit."""
