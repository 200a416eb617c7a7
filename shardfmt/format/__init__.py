"""Format 1.0 and the catalogue that every format opens as: encoding and validation, no I/O."""
