"""Errors advise options of `shardfmt.load`, for which each trainer has a word of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import shardfmt as sf


@contextmanager
def leniency_is(remedy: str) -> Iterator[None]:
    """Add to an error that advises `allow_missing` or `allow_unused` what to do in their place."""
    try:
        yield
    except sf.MismatchError as error:
        if "allow_missing" in str(error) or "allow_unused" in str(error):
            error.add_note(f"In place of allow_missing and allow_unused, {remedy}.")
        raise
