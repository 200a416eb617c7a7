"""Takes the optimizer state out of a manifest, so that the files which hold only that can be deleted."""

from typing import Literal

from shardfmt.format.catalogue import Blob, Catalogue, PerRankValue
from shardfmt.format.file_records import features_of
from shardfmt.format.manifest import decode_manifest, seal, unseal
from shardfmt.format.names import branches
from shardfmt.format.optimizers import optimizer_names
from shardfmt.format.strict_json import Json
from shardfmt.format.versions import PARTIAL

OptimizerFiles = Literal["none", "separate", "mixed"]


def optimizer_files(catalogue: Catalogue) -> OptimizerFiles:
    """Whether a checkpoint has optimizer state, and whether that lies in files of its own."""
    optimizer = optimizer_names(catalogue)
    if not optimizer:
        return "none"
    needed = _files_of(catalogue, set(catalogue.names()) - optimizer)
    needed.update(blob.file for blob in catalogue.attachments.values())
    return "separate" if needed.isdisjoint(_files_of(catalogue, optimizer)) else "mixed"


def thinned_manifest(manifest: bytes) -> bytes:
    """The same manifest without its optimizers, and without the files that nothing else uses.

    It edits the JSON, so that members which this release does not know stay as they are.
    """
    catalogue, record = decode_manifest(manifest), unseal(manifest)
    del record["checksum"]
    dropped = optimizer_names(catalogue)
    record["tensors"] = [tensor for tensor in record["tensors"] if tensor["name"] not in dropped]
    remaining = set(catalogue.names()) - dropped
    for member, names in [("aliases", remaining), ("values", remaining), ("containers", branches(remaining))]:
        if member in record:
            record[member] = {name: item for name, item in record[member].items() if name in names}
    record["placements"] = _keep_used(
        record["placements"], [(item, "placement") for item in record["tensors"]]
    )

    references = _file_references(record)
    records = list(catalogue.files.values())
    used = {holder[key] for holder, key in references}
    deltas = [record["files"][index] for index in used if records[index].base is not None]
    record["files"] = _keep_used(record["files"], references + [(file, "base") for file in deltas])
    features = features_of([catalogue.files[file["path"]] for file in record["files"]])
    record["required_features"] = [
        name for name in record["required_features"] if name in (*features, PARTIAL)
    ]
    record["run"]["thinned"] = True
    if bases := {path.rpartition("/")[0] for path, file in catalogue.files.items() if file.shared}:
        record["run"]["former_bases"] = sorted(bases)

    thinned = seal(record)
    decode_manifest(thinned)  # it replaces a sound manifest, so it must open
    return thinned


def _files_of(catalogue: Catalogue, names: set[str]) -> set[str]:
    """The data files in which these tensors and values lie."""
    placements = {tensor.placement for name in names if (tensor := catalogue.tensor(name))}
    files = {piece.file for placement in placements for piece in placement.pieces}
    for name in names:
        value = catalogue.values.get(name)
        if isinstance(value, Blob):
            files.add(value.file)
        elif isinstance(value, PerRankValue):
            files.update(blob.file for blob, _ in filter(None, value.items))
    return files


def _file_references(record: Json) -> list[tuple[Json, Json]]:
    """Each place where a manifest has the index of a file, as a container and a key."""
    references: list[tuple[Json, Json]] = []
    for placement in record["placements"]:
        references += [(piece, 1) for piece in placement["pieces"]]
    for value in record.get("values", {}).values():
        if "file" in value:
            references.append((value, "file"))
        elif "per_rank" in value:
            references += [(item, 0) for item in value["per_rank"]["items"] if item is not None]
    attachments = record.get("attachments", {})
    return references + [(attachments, name) for name in attachments]


def _keep_used(items: list[Json], references: list[tuple[Json, Json]]) -> list[Json]:
    """The items that the references lead to. Each reference is changed to its item's new index."""
    used = sorted({holder[key] for holder, key in references})
    new_index = {old: new for new, old in enumerate(used)}
    for holder, key in references:
        holder[key] = new_index[holder[key]]
    return [items[index] for index in used]
