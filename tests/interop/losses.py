"""Deletes and cuts short each file of a checkpoint in turn, and holds `verify` to account for it."""

import re
from fnmatch import fnmatch

import shardfmt as sf


def is_named(path, notices):
    """Whether a notice has the file's path, that of a folder around it, its name or a pattern for that."""
    names = [str(path), path.name, *(f"{folder}/" for folder in path.parents[:-1])]
    names += ["/".join(path.parts[1:end]) + "/" for end in range(2, len(path.parts))]  # within a run's step
    names.append(re.sub(r"_\d+\.\w+$", "", path.name))  # a rank's file goes by what it holds
    words = [word.strip(".") for notice in notices for word in re.findall(r"[\w*./-]+", notice)]
    return any(fnmatch(name, word) for name in names for word in words)


def assert_no_loss_is_silent(folder):
    """Each loss is an error, or a notice names the file: as absent, or as one that is not checked."""
    silent = []
    for file in [path for path in folder.rglob("*") if path.is_file() and path.name != "README.md"]:
        data = file.read_bytes()
        for rest in (None, b"", data[: len(data) // 2]):
            file.unlink(missing_ok=True)
            if rest is not None:
                file.write_bytes(rest)
            try:
                notices = sf.verify(folder).notices
            except (sf.DamagedError, sf.NotFoundError):
                continue
            if not is_named(file.relative_to(folder), notices):
                silent.append((file, rest and len(rest), notices))
        file.write_bytes(data)
    assert not silent, "\n".join(map(str, silent))
