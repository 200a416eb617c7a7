"""Writes the corpus to a new folder: `python -m tools.conformance.generate FOLDER`."""

import argparse
import json
import lzma
from collections.abc import Iterator
from pathlib import Path

from tools.conformance.corpus import PACKED, Files, Json, write_files
from tools.conformance.generate import invalid_files, invalid_manifests, invalid_values, valid, valid_values

_LARGE = 32 << 10  # only the cases about limits are larger, and those repeat themselves


def generate() -> Iterator[tuple[Json, Files]]:
    """Each case's record and files."""
    for module in (valid, valid_values, invalid_manifests, invalid_files, invalid_values):
        for record, draft in module.cases():
            yield record, draft.render()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists")
    lines = []
    for record, files in generate():
        small = {path: data for path, data in files.items() if len(data) <= _LARGE}
        large = {path + PACKED: lzma.compress(data) for path, data in files.items() if path not in small}
        write_files(small | large, folder / record["name"])
        lines.append(json.dumps(record, separators=(",", ":")))
    (folder / "cases.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
