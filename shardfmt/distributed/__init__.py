"""How ranks meet, exchange messages and fail together. It knows nothing of checkpoints."""
