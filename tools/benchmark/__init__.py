"""shardfmt against DCP, one file per tensor, and the raw limit. Run `python -m tools.benchmark`."""
