"""Opens a nanotron checkpoint as a catalogue."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeVar

from shardfmt.engine.read.source import Source
from shardfmt.format.catalogue import Blob, Catalogue, InlineValue
from shardfmt.format.lenient_text import MAX_TYPED_BYTES, read_typed_json
from shardfmt.format.strict_json import Json, reading_file
from shardfmt.format.values import encode_value
from shardfmt.interop.hf.files import attach_companions
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.metadata import NanotronMetadata, parse_metadata
from shardfmt.interop.nanotron.model import EMBEDDING, HEAD, Model
from shardfmt.interop.nanotron.paths import Topology
from shardfmt.interop.nanotron.read_optimizer import OptimizerFiles, read_optimizer
from shardfmt.interop.nanotron.read_scheduler import read_scheduler
from shardfmt.interop.nanotron.read_weights import SavedWeight, first_rank_only, read_weights
from shardfmt.storage import Listing, Store

T = TypeVar("T")

_CONFIGS = (paths.MODEL_CONFIG, paths.RUN_CONFIG)


def is_nanotron(listing: Listing) -> bool:
    """Whether a folder is one step of a nanotron run, whole or not."""
    files, folders = listing
    return paths.METADATA in files or (paths.MODEL in folders and any(name in files for name in _CONFIGS))


def open_nanotron(store: Store, listing: Listing) -> Source:
    """Open one step's folder. Every header is read, since only those say where the shards belong."""
    if paths.METADATA not in listing.files:
        raise paths.incomplete(store, [paths.METADATA])
    metadata = _read_json(store, paths.METADATA, parse_metadata)
    model = Model({})
    if paths.MODEL_CONFIG in listing.files:
        model = _read_json(store, paths.MODEL_CONFIG, Model)
    source = Source(store, Catalogue(paths.FORMAT, metadata.dialect.version))
    catalogue = source.catalogue

    weights, pp, experts = read_weights(store, metadata.tp, model, source.threads)
    with reading_file(store.url(paths.METADATA)):
        sizes = Topology(pp, metadata.dp, metadata.tp, experts).checked()
    stage_of = _parameter_stages(weights, model, pp)
    assumed = model.stage_parameters(stage_of, pp)
    optimizer = read_optimizer(store, sizes, weights, assumed, source.threads) or OptimizerFiles(sizes)
    stages = optimizer.groups or assumed
    scheduler = read_scheduler(store, optimizer.sizes, stages, first_rank_only(weights), source.threads)

    _add_tensors(catalogue, weights, stage_of, optimizer)
    if model.tied and EMBEDDING in weights:
        catalogue.aliases[paths.weight_name(HEAD)] = paths.weight_name(EMBEDDING)
    if scheduler:
        catalogue.values[paths.SCHEDULER_VALUE], metadata.dialect.scheduler_per_rank = scheduler
    with reading_file(store.url(paths.METADATA)):
        _add_metadata(catalogue, metadata)
    _account_for_files(source, listing)
    return source


def _read_json(store: Store, path: str, parse: Callable[[Json], T]) -> T:
    data = store.read(path, MAX_TYPED_BYTES)
    with reading_file(store.url(path)):
        return parse(read_typed_json(data))


def _parameter_stages(weights: Mapping[str, SavedWeight], model: Model, pp: int) -> dict[str, int]:
    """The parameters in their likely order, with their stages. A replicated one's file names no stage."""
    blocks = {name: name.partition(".pp_block.")[0] for name in weights}
    stated = {blocks[name]: weight.stage for name, weight in weights.items() if weight.stage is not None}
    shape = weights[EMBEDDING].shape if EMBEDDING in weights else ()
    by_cost = model.block_stages(pp, shape[0]) if model.known and shape else []

    def stage(name: str) -> int:
        if blocks[name] in stated:
            return stated[blocks[name]]
        block = model.block(name)
        if by_cost and block is not None:
            return by_cost[block]
        return pp - 1

    return {name: stage(name) for name in model.ordered(weights)}


def _add_tensors(
    catalogue: Catalogue,
    weights: Mapping[str, SavedWeight],
    stage_of: Mapping[str, int],
    optimizer: OptimizerFiles,
) -> None:
    """The optimizer knows the order and the stage of each parameter that it trains."""
    trained: dict[str, int] = {}
    for stage, groups in enumerate(optimizer.groups):
        trained |= {name: stage for name in groups.by_parameter() if name not in trained}
    for parameter in {**trained, **stage_of}:
        name, stage = paths.weight_name(parameter), trained.get(parameter, stage_of[parameter])
        catalogue.tensors[name] = weights[parameter].tensor(name, stage, optimizer.sizes)
    catalogue.tensors.update(optimizer.tensors)
    catalogue.values.update(optimizer.values)
    catalogue.mesh = optimizer.sizes.axes


def _add_metadata(catalogue: Catalogue, metadata: NanotronMetadata) -> None:
    dialect = dataclasses.asdict(metadata.dialect)
    catalogue.values[paths.PROGRESS_VALUE] = InlineValue(encode_value(metadata.progress, "'metas'"))
    catalogue.values[paths.DIALECT_VALUE] = InlineValue(encode_value(dialect, "a field"))
    catalogue.metadata = encode_value(metadata.custom, "'custom_metas'")


def _account_for_files(source: Source, listing: Listing) -> None:
    catalogue = source.catalogue
    catalogue.attachments = {name: Blob(name) for name in _CONFIGS if name in listing.files}
    attach_companions(source, listing)  # the tokenizer of a model that came from Hugging Face
    # Every file in these folders has been read: one that does not belong there is refused.
    catalogue.read_files.update([paths.METADATA, paths.MODEL, paths.OPTIMIZER, paths.SCHEDULER_FOLDER])
    if paths.RANDOM in listing.folders:
        catalogue.left_behind[f"{paths.RANDOM}/"] = (
            "its random states are pickles that only nanotron's code can open, and nanotron does not read "
            "them when it resumes"
        )
    if paths.MODEL_CONFIG not in listing.files:
        catalogue.notices.append(
            f"{paths.MODEL_CONFIG} is missing, so the size of a head and any tied head are unknown"
        )
