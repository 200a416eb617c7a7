"""Text and JSON as people and their editors save them: with a BOM, as UTF-16, with CRLF."""

import codecs
import json

from shardfmt.errors import DamagedError
from shardfmt.format.strict_json import Json

MAX_TYPED_BYTES = 64 << 20  # the index of a model with 100,000 tensors takes a sixth of this

# The mark of little-endian UTF-32 starts with that of UTF-16, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_typed_text(data: bytes) -> str:
    """The text, without a byte order mark, and with `\\n` between its lines."""
    try:
        text = data.decode(_encoding(data))
    except UnicodeError as error:
        raise DamagedError(f"it is not text in UTF-8 or UTF-16 ({error})") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if len(data) > 1 and (data[0] == 0) != (data[1] == 0):  # no mark, and an ASCII character in two bytes
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


def read_typed_json(data: bytes) -> Json:
    """JSON as the programs that own such files read it: NaN is allowed, and of equal keys the last wins."""
    try:
        return json.loads(read_typed_text(data))
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"it is not valid JSON ({error})") from None
