"""Attaches a tokenizer, or any other small files."""

import dataclasses
import os
from collections.abc import Mapping

from shardfmt.errors import NotFoundError, UsageError, list_some
from shardfmt.format.catalogue import Blob, Catalogue
from shardfmt.format.limits import MAX_BLOB_BYTES
from shardfmt.interop.hf.files import is_companion
from shardfmt.storage import Location, open_store

Attachments = Mapping[str, bytes | str | os.PathLike[str]]

_TEMPLATES = "additional_chat_templates"
_OF_THE_MODEL = ("modules.json", "config_sentence_transformers.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json")


def with_tokenizer(catalogue: Catalogue, location: Location) -> Catalogue:
    """`catalogue` with another tokenizer. `location` is its folder, or one of its files."""
    folder = open_store(location)
    parent, name = folder.split()
    if _is_tokenizer_file(name) and parent.size(name) is not None:
        folder = parent
    paths = [*folder.list().files, *(f"{_TEMPLATES}/{name}" for name in folder.list(_TEMPLATES).files)]
    names = sorted(filter(_is_tokenizer_file, paths))
    if all(name in _SETTINGS or "chat_template" in name for name in names):
        raise NotFoundError(
            f"{folder.url()} holds no tokenizer; name a folder that has tokenizer.json, tokenizer.model or "
            "a vocabulary, or a model on the Hub as hf://OWNER/MODEL"
        )
    # A file of the old tokenizer that stayed would be read together with the new one.
    old = [name for name in catalogue.attachments if _is_tokenizer_file(name)]
    return _replaced(catalogue, old, {name: folder.read(name, MAX_BLOB_BYTES) for name in names})


def with_attachments(catalogue: Catalogue, attachments: Attachments) -> Catalogue:
    """`catalogue` with further files, each given by its bytes or by its path."""
    contents = {}
    for name, content in attachments.items():
        contents[name] = content if isinstance(content, bytes) else read_attachment(name, content)
    return _replaced(catalogue, [name for name in contents if name in catalogue.attachments], contents)


def read_attachment(name: str, path: Location) -> bytes:
    folder, file = open_store(path).split()
    size = folder.size(file)
    if size is None or size > MAX_BLOB_BYTES:
        fault = "there is no file" if size is None else "there is more than that in"
        raise UsageError(
            f"the attachment {name} must be bytes, or the path of a file of up to 1 GiB; {fault} "
            f"{folder.url(file)}"
        )
    return folder.read(file, MAX_BLOB_BYTES)


def _replaced(catalogue: Catalogue, old: list[str], new: Mapping[str, bytes]) -> Catalogue:
    attachments = {name: blob for name, blob in catalogue.attachments.items() if name not in old}
    attachments |= {name: Blob(name, data=data) for name, data in new.items()}
    notices = list(catalogue.notices)
    if old:
        notices.append(f"replaced on request: the source's own {list_some(old)}")
    return dataclasses.replace(catalogue, attachments=attachments, notices=notices)


def _is_tokenizer_file(name: str) -> bool:
    if name == "tokenizer_config.json":
        return True
    of_the_model = name.endswith(("config.json", ".safetensors")) or name in _OF_THE_MODEL
    return is_companion(name) and not of_the_model
