"""nanotron's checkpoint folders, versions 1.2 to 1.5."""

from shardfmt.interop.nanotron.reader import is_nanotron, latest_step, open_nanotron

__all__ = ["is_nanotron", "latest_step", "open_nanotron"]
