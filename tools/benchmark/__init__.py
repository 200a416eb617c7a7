"""shardfmt against DCP, other loaders, and the raw limit. Run `python -m tools.benchmark`."""
