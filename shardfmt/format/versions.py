"""Which versions and features of the format this release reads."""

import re
from collections.abc import Iterable

from shardfmt.errors import DamagedError, TooNewError
from shardfmt.format.strict_json import Json, expect, field, short_repr

FORMAT = "shardfmt"
VERSION = "1.0"
"""What is written unless a feature needs more."""
LATEST_VERSION = "1.1"
KNOWN_VERSIONS = (VERSION, LATEST_VERSION)

PARTIAL = "partial"
CODED = "coded"
DELTA = "delta"
SHARED = "shared"

_MAJOR = 1
_FEATURES = {PARTIAL: VERSION, CODED: LATEST_VERSION, DELTA: LATEST_VERSION, SHARED: LATEST_VERSION}

_CLAIMED_VERSION = re.compile(rb'"version"\s*:\s*"([1-9][0-9]{0,8}\.[0-9]{1,9})"')
_CLAIMED_FEATURES = re.compile(rb'"required_features"\s*:\s*\[([^\]]*)')


def version_for(features: Iterable[str]) -> str:
    """The oldest version that has all of `features`."""
    return max((_FEATURES[feature] for feature in features), key=KNOWN_VERSIONS.index, default=VERSION)


def check_version(record: Json) -> None:
    """Raise `TooNewError` if a manifest or record needs a version or a feature that this release lacks."""
    version = field(record, "version", str)
    parsed = re.fullmatch(r"([1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})", version)
    if parsed is None:
        raise DamagedError(f"{short_repr(version)} is not a version")
    if int(parsed[1]) > _MAJOR:
        raise TooNewError(f"has the newer format version {version}, and this release reads {_MAJOR}.x")
    for feature in field(record, "required_features", list):
        if expect(feature, str, "a feature") not in _FEATURES:
            raise TooNewError(f"needs the feature {short_repr(feature)}, which this release does not know")


def refuse_if_newer(head: bytes) -> None:
    """Raise `TooNewError` if the first bytes of a manifest claim a later version or an unknown feature.

    This is for a manifest that is too large to read. A later release may have raised the limit, and what is
    taken for damage can be deleted.
    """
    version = _CLAIMED_VERSION.search(head)
    if not head.startswith(b'{"checksum":"') or version is None:
        return
    features = _CLAIMED_FEATURES.search(head)
    names = re.findall(r'"([^"]*)"', features[1].decode(errors="replace")) if features else []
    check_version({"version": version[1].decode(), "required_features": names})
    if version[1].decode() not in KNOWN_VERSIONS:
        raise TooNewError(
            f"has the newer format version {version[1].decode()}, and is too large for this release"
        )
