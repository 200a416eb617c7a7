"""Chooses names by glob patterns."""

import fnmatch
import re
from collections.abc import Callable, Sequence

Filter = str | Sequence[str] | Callable[[str], bool]


def matcher(patterns: Filter) -> Callable[[str], object]:
    """A pattern matches a name, and all that lies below that name."""
    if callable(patterns):
        return patterns
    listed = [patterns] if isinstance(patterns, str) else patterns
    forms = [fnmatch.translate(pattern.strip().rstrip("/") + end) for pattern in listed for end in ("", "/*")]
    return re.compile("|".join(forms) or "(?!)").match
