"""Chooses names by glob patterns."""

import fnmatch
import re
from collections.abc import Callable, Sequence

Filter = str | Sequence[str] | Callable[[str], bool]

_NEVER = "(?!)"  # an empty expression would match every name


def matcher(patterns: Filter) -> Callable[[str], object]:
    """Turn glob patterns into a test of names. A pattern also matches all that lies below what it matches."""
    if callable(patterns):
        return patterns
    listed = [patterns] if isinstance(patterns, str) else patterns
    expressions = []
    for pattern in listed:
        stem = pattern.strip().rstrip("/")
        expressions += [fnmatch.translate(stem), fnmatch.translate(f"{stem}/*")]
    return re.compile("|".join(expressions) or _NEVER).match
