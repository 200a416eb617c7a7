"""nanotron's checkpoint folders, versions 1.2 to 1.5."""
