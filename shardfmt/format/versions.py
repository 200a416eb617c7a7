"""Which versions and features of the format this release reads."""

import re

from shardfmt.errors import DamagedError, TooNewError
from shardfmt.format.strict_json import Json, brief, expect, field

FORMAT = "shardfmt"
VERSION = "1.0"
PARTIAL = "partial"

_MAJOR = 1
_FEATURES = {PARTIAL}


def check_version(record: Json) -> None:
    version = field(record, "version", str)
    parsed = re.fullmatch(r"([1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})", version)
    if parsed is None:
        raise DamagedError(f"{brief(version)} is not a version")
    if int(parsed[1]) > _MAJOR:
        raise TooNewError(f"has the newer format version {version}, and this release reads {_MAJOR}.x")
    for feature in field(record, "required_features", list):
        if expect(feature, str, "a feature") not in _FEATURES:
            raise TooNewError(f"needs the feature {brief(feature)}, which this release does not know")
