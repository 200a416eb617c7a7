"""Makes the corpus from the specification alone. Nothing here may import shardfmt."""
