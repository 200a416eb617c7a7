"""A whole checkpoint as one unsharded file."""
