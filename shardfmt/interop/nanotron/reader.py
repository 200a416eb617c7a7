"""Opens a nanotron checkpoint as a catalogue."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from shardfmt.engine.source import Source
from shardfmt.errors import NotFoundError, some
from shardfmt.format.catalogue import Blob, Catalogue, InlineValue
from shardfmt.format.strict_json import Json, blame, brief, damaged
from shardfmt.format.typed import MAX_TYPED_BYTES, read_typed_json, read_typed_text
from shardfmt.format.values import encode_value
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.metadata import Metadata, parse_metadata
from shardfmt.interop.nanotron.model import EMBEDDING, HEAD, Model
from shardfmt.interop.nanotron.paths import Topology
from shardfmt.interop.nanotron.read_optimizer import Optimizer, read_optimizer
from shardfmt.interop.nanotron.read_scheduler import read_scheduler
from shardfmt.interop.nanotron.read_weights import Weight, first_rank_only, read_weights
from shardfmt.storage import Listing, Store

T = TypeVar("T")

_CONFIGS = (paths.MODEL_CONFIG, paths.RUN_CONFIG)
_KNOWN = (*_CONFIGS, paths.METADATA, paths.MODEL, paths.OPTIMIZER, paths.SCHEDULER_FOLDER, paths.RANDOM)
_MAX_LATEST_BYTES = 4096


def is_nanotron(listing: Listing) -> bool:
    """Whether a folder is one step of a nanotron run, whole or not."""
    files, folders = listing
    return paths.METADATA in files or (paths.MODEL in folders and any(name in files for name in _CONFIGS))


def latest_step(store: Store) -> Store:
    """The step that a run folder's `latest.txt` names."""
    data = store.read(paths.LATEST, _MAX_LATEST_BYTES)
    with blame(store.url(paths.LATEST)):
        text = read_typed_text(data).strip()
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise damaged(store.url(paths.LATEST), f"it holds {brief(text)} in place of a step number")
    step = store.child(str(int(text)))
    if not any(step.list()):
        raise NotFoundError(
            f"{store.url(paths.LATEST)} names step {text}, which is not there; name a step's folder instead"
        )
    return step


def open_nanotron(store: Store) -> Source:
    """Reads every header, since only those say where the shards belong. No tensor is read."""
    listing = store.list()
    if paths.METADATA not in listing.files:
        raise paths.incomplete(store, [paths.METADATA])
    metadata = _read_json(store, paths.METADATA, parse_metadata)
    model = _read_json(store, paths.MODEL_CONFIG, Model) if paths.MODEL_CONFIG in listing.files else Model({})
    source = Source(store, Catalogue(paths.FORMAT, metadata.dialect.version))
    catalogue = source.catalogue

    weights, pp, experts = read_weights(store, metadata.tp, model, source.threads)
    with blame(store.url(paths.METADATA)):
        sizes = Topology(pp, metadata.dp, metadata.tp, experts).checked()
    homes = _homes(weights, model, pp)
    assumed = model.stage_parameters(homes, pp)
    optimizer = read_optimizer(store, sizes, weights, assumed, source.threads) or Optimizer(sizes)
    stages = optimizer.groups or assumed
    scheduler = read_scheduler(store, optimizer.sizes, stages, first_rank_only(weights), source.threads)

    _add_tensors(catalogue, weights, homes, optimizer)
    if model.tied and EMBEDDING in weights:
        catalogue.aliases[paths.weight_name(HEAD)] = paths.weight_name(EMBEDDING)
    if scheduler:
        catalogue.values[paths.SCHEDULER_VALUE], metadata.dialect.scheduler_per_rank = scheduler
    with blame(store.url(paths.METADATA)):
        _add_metadata(catalogue, metadata)
    catalogue.attachments = {name: Blob(name) for name in _CONFIGS if name in listing.files}
    catalogue.notices = _notices(listing)
    return source


def _read_json(store: Store, path: str, parse: Callable[[Json], T]) -> T:
    data = store.read(path, MAX_TYPED_BYTES)
    with blame(store.url(path)):
        return parse(read_typed_json(data))


def _homes(weights: Mapping[str, Weight], model: Model, pp: int) -> dict[str, int]:
    """The parameters in their likely order, with their stages. A replicated one's file names no stage."""
    blocks = {name: name.partition(".pp_block.")[0] for name in weights}
    stated = {blocks[name]: weight.stage for name, weight in weights.items() if weight.stage is not None}
    shape = weights[EMBEDDING].shape if EMBEDDING in weights else ()
    by_rule = model.block_stages(pp, shape[0]) if model.known and shape else []

    def stage(name: str) -> int:
        block = model.block(name)
        return stated.get(blocks[name], by_rule[block] if by_rule and block is not None else pp - 1)

    return {name: stage(name) for name in model.ordered(weights)}


def _add_tensors(
    catalogue: Catalogue, weights: Mapping[str, Weight], homes: Mapping[str, int], optimizer: Optimizer
) -> None:
    """The optimizer knows the order and the stage of each parameter that it trains."""
    trained: dict[str, int] = {}
    for stage, groups in enumerate(optimizer.groups):
        trained |= {name: stage for name in groups.by_parameter() if name not in trained}
    for parameter in {**trained, **homes}:
        name, stage = paths.weight_name(parameter), trained.get(parameter, homes[parameter])
        catalogue.tensors[name] = weights[parameter].tensor(name, stage, optimizer.sizes)
    catalogue.tensors.update(optimizer.tensors)
    catalogue.values.update(optimizer.values)
    catalogue.mesh = optimizer.sizes.axes


def _add_metadata(catalogue: Catalogue, metadata: Metadata) -> None:
    dialect = dataclasses.asdict(metadata.dialect)
    catalogue.values[paths.PROGRESS_VALUE] = InlineValue(encode_value(metadata.progress, "'metas'"))
    catalogue.values[paths.DIALECT_VALUE] = InlineValue(encode_value(dialect, "a field"))
    catalogue.metadata = encode_value(metadata.custom, "'custom_metas'")


def _notices(listing: Listing) -> list[str]:
    notices = []
    if paths.RANDOM in listing.folders:
        notices.append(
            f"{paths.RANDOM}/ is left behind: its random states are pickles that only nanotron's code can "
            "open, and nanotron does not read them when it resumes"
        )
    if paths.MODEL_CONFIG not in listing.files:
        notices.append(
            f"{paths.MODEL_CONFIG} is missing, so the size of a head and any tied head are unknown"
        )
    if others := [
        name for name in (*listing.files, *listing.folders) if name not in _KNOWN and name[0] != "."
    ]:
        notices.append(f"left behind, as no part of nanotron's format: {some(sorted(others))}")
    return notices
