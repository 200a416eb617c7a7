"""Brings the JSON files of an export into the form that their consumers read."""

import msgspec

from shardfmt.engine.offline.folder import OutputFile, small_file
from shardfmt.errors import DamagedError
from shardfmt.format.lenient_text import read_typed_json, read_typed_text


def with_plain_json(files: list[OutputFile]) -> tuple[list[OutputFile], list[str]]:
    """`files` with all JSON in UTF-8 without a byte order mark, and a notice for each that is no JSON."""
    result, notices = [], []
    for file in files:
        if file.path.endswith(".json"):
            try:
                file = _in_plain_utf8(file)
            except DamagedError as error:
                notices.append(
                    f"{file.path} is copied as it is, but {error}, so it will not load; mend it in the output"
                )
        result.append(file)
    return result, notices


def _in_plain_utf8(file: OutputFile) -> OutputFile:
    data = b"".join(file.chunks())
    try:
        # This builds no objects, which for a large tokenizer would take ten times its size.
        msgspec.json.decode(data.decode(), type=msgspec.Raw)
    except (ValueError, RecursionError, msgspec.DecodeError):
        read_typed_json(data)  # this also takes other encodings, and NaN as transformers does
        return small_file(file.path, read_typed_text(data).encode())
    return file
