"""The conformance suite of the format: see spec/conformance.md."""
