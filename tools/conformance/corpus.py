"""The corpus as it lies on disk."""

import hashlib
import json
import lzma
from pathlib import Path
from typing import Any

SPEC = Path(__file__).resolve().parents[2] / "spec"
CORPUS = SPEC / "corpus"
CORPUS_1_1 = SPEC / "corpus-1.1"
RUN_CORPUS = SPEC / "corpus-runs"
PACKED = ".xz"

Json = Any
Files = dict[str, bytes]  # by their paths


def cases(corpus: Path = CORPUS) -> list[Json]:
    return json.loads((corpus / "cases.json").read_bytes())


def stored_files(folder: Path) -> Files:
    paths = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {path: (folder / path).read_bytes() for path in paths}


def files_of(name: str, corpus: Path = CORPUS) -> Files:
    """The files of a case, unpacked, by their paths."""
    return {
        path.removesuffix(PACKED): lzma.decompress(data) if path.endswith(PACKED) else data
        for path, data in stored_files(corpus / name).items()
    }


def write_files(files: Files, folder: Path) -> Path:
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    return folder


def digest(corpus: Path = CORPUS) -> str:
    """The SHA-256 of a listing, as `sha256sum` prints it, of all files in the order of their paths."""
    lines = [f"{hashlib.sha256(data).hexdigest()}  {path}\n" for path, data in stored_files(corpus).items()]
    return hashlib.sha256("".join(lines).encode()).hexdigest()
