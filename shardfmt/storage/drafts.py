"""The names of drafts: files that are being written, and get their real name once they are whole."""

import os
import re

_DRAFT = re.compile(r"\.shardfmt-[0-9a-f]{16}\.tmp")


def draft_name() -> str:
    """A new name that no other writer has."""
    return f".shardfmt-{os.urandom(8).hex()}.tmp"


def is_draft(name: str) -> bool:
    """Whether a file name is that of a draft, such as a killed writer leaves behind."""
    return _DRAFT.fullmatch(name) is not None
