"""Reads the files of settings that are attached to a checkpoint, such as `config.json`."""

from shardfmt.engine.read.source import Source
from shardfmt.format.lenient_text import read_typed_json
from shardfmt.format.strict_json import Json, expect, reading_file

CONFIG = "config.json"

Config = dict[str, Json]


def read_config(source: Source, name: str = CONFIG) -> Config | None:
    """The content of the attached JSON file `name`, or None if there is no such file."""
    if name not in source.catalogue.attachments:
        return None
    data = source.blob(source.catalogue.attachments[name])
    with reading_file(config_location(source, name)):
        return expect(read_typed_json(data), dict, "its content")


def config_location(source: Source, name: str = CONFIG) -> str:
    """Where an attached file is, in words for a message."""
    blob = source.catalogue.attachments[name]
    if blob.data is not None:  # it was given with the command, and is no file of the source
        return f"the attached {name}"
    if blob.key is None:
        return source.store.url(blob.file)
    return f"the {name} attached to {source.store.url()}"
