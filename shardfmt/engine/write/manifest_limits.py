"""Finds out before any data is written whether the manifest would break a limit of the format."""

import dataclasses
from collections.abc import Iterable, Mapping

from shardfmt.engine.write.assign_tensors import FilePlan
from shardfmt.engine.write.commit import data_folder
from shardfmt.format import limits
from shardfmt.format.catalogue import Catalogue, FileRecord, InlineValue, Placement, TensorInfo
from shardfmt.format.manifest import encode_manifest
from shardfmt.format.strict_json import Json, dumps, dumps_records

_ANY_ID = "0" * 16
_ENTRY_BYTES = 64  # about the least that an entry takes in a header
_RECORD_BYTES = 100  # more than the keys and numbers around a name, or the true numbers of a file, can add


class ManifestLimits:
    """Checks the manifests of one plan. Making it checks the limits on layouts, pieces and per-rank values.

    Encoding the manifest of very many tensors takes seconds. So those limits are checked on one tensor of
    each kind, and the whole is encoded only if it might be too large.
    """

    def __init__(self, draft: Catalogue, files: Iterable[FilePlan]) -> None:
        stand_ins = {file.name: _stand_in(file) for file in files}
        self._draft = dataclasses.replace(draft, files=stand_ins, save_id=_ANY_ID)
        examples: dict[Placement, TensorInfo] = {}
        for tensor in draft.tensors.values():
            examples.setdefault(tensor.placement, tensor)  # tensors with one placement have one hint
        sample = dataclasses.replace(
            self._draft,
            tensors={tensor.name: tensor for tensor in examples.values()},
            aliases={},
            containers={},
            omitted=[],
        )
        names = dumps_records([list(draft.tensors), draft.aliases, draft.containers, draft.omitted])
        records = len(draft.tensors) + len(self._draft.files)
        self._most_bytes = len(_encode(sample)) + len(names) + records * _RECORD_BYTES

    def check_size(self, value_sizes: Mapping[str, int], metadata: Json, run: dict[str, Json] | None) -> None:
        """Raises `UsageError` if the manifest is too large, given the sizes of the values that lie in it."""
        most_bytes = self._most_bytes + len(dumps([list(value_sizes), metadata, run]))
        most_bytes += sum(value_sizes.values()) + (len(value_sizes) + 1) * _RECORD_BYTES
        if most_bytes <= limits.MAX_MANIFEST_BYTES:
            return
        # A string takes two bytes more than its length.
        stand_ins = {
            name: InlineValue("." * (size - 2) if size > 1 else 0) for name, size in value_sizes.items()
        }
        values = {**stand_ins, **self._draft.values}
        _encode(dataclasses.replace(self._draft, values=values, metadata=metadata, run=run))


def _stand_in(file: FilePlan) -> FileRecord:
    header_size = file.entries * _ENTRY_BYTES
    return FileRecord(header_size + file.nbytes, header_size, _ANY_ID, 0, _ANY_ID, file.rank)


def _encode(catalogue: Catalogue) -> bytes:
    return encode_manifest(catalogue, data_folder(_ANY_ID))
