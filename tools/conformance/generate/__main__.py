"""Writes a corpus to a new folder: `python -m tools.conformance.generate [--corpus NAME] FOLDER`."""

import argparse
import json
import lzma
from collections.abc import Iterator
from pathlib import Path

from tools.conformance.corpus import PACKED, Files, Json, write_files
from tools.conformance.generate import (
    invalid_coded,
    invalid_files,
    invalid_manifests,
    invalid_values,
    runs,
    valid,
    valid_coded,
    valid_values,
)
from tools.conformance.generate.coded_draft import STEP

_LARGE = 32 << 10  # only the cases about limits are larger, and those repeat themselves


def generate() -> Iterator[tuple[Json, Files]]:
    """Each case's record and files."""
    for module in (valid, valid_values, invalid_manifests, invalid_files, invalid_values):
        for record, draft in module.cases():
            yield record, draft.render()


def generate_1_1() -> Iterator[tuple[Json, Files]]:
    """Likewise, for what format 1.1 adds."""
    for module in (valid_coded, invalid_coded):
        for record, draft in module.cases():
            yield record | {"checkpoint": STEP}, draft.render()


_GENERATORS = {"corpus": generate, "corpus-1.1": generate_1_1, "corpus-runs": runs.cases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--corpus", choices=_GENERATORS, default="corpus", help="which of them to write")
    options = parser.parse_args()
    folder = options.folder
    if folder.exists():
        parser.error(f"{folder} exists")
    lines = []
    for record, files in _GENERATORS[options.corpus]():
        small = {path: data for path, data in files.items() if len(data) <= _LARGE}
        large = {path + PACKED: lzma.compress(data) for path, data in files.items() if path not in small}
        write_files(small | large, folder / record["name"])
        lines.append(json.dumps(record, separators=(",", ":")))
    (folder / "cases.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
