"""Writes the folder that nanotron would have saved at other sizes, so that it resumes with no merging."""

import json
from collections.abc import Iterator, Mapping
from functools import partial

from packaging.version import Version

from shardfmt.engine.offline.folder import OutputFile, small_file
from shardfmt.engine.offline.job import Job, WriteReport
from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.metadata import TensorMetadata
from shardfmt.interop.destination import write_foreign_folder
from shardfmt.interop.hf.files import attached_file
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.contents import NanotronContents
from shardfmt.interop.nanotron.metadata import encode_metadata
from shardfmt.interop.nanotron.paths import Rank
from shardfmt.interop.nanotron.run_config import VOCAB_SIZE
from shardfmt.interop.nanotron.target import OutputTopology
from shardfmt.interop.nanotron.write_optimizer import optimizer_files, scheduler_files
from shardfmt.interop.streamed import StreamedTensor, safetensors_file
from shardfmt.storage import Store

_ZERO_STAGE = "optimizer.zero_stage"


def write_nanotron(
    job: Job,
    source: Source,
    store: Store,
    sizes: Mapping[str, int],
    *,
    zero: int | None,
    vocab_size: int | None,
    overwrite: bool,
) -> WriteReport:
    """Write `source`, whose model has nanotron's names, as one step's folder. The options are `reshard`'s."""
    contents = NanotronContents(source)
    target = OutputTopology(contents, sizes, zero, vocab_size)
    files = [
        *_weight_files(contents, target, job.budget.window),
        *optimizer_files(contents, target, job.budget.window),
        *scheduler_files(contents, target),
        *(attached_file(source, name) for name in contents.companions),
        *_run_config(contents, target),
        _metadata(contents, target),
        _model_config(contents, target),  # last, since nanotron recognises a checkpoint by it
    ]
    written = write_foreign_folder(job, store, files, overwrite)

    tensors = len(contents.weights)
    for state in contents.state.values():
        tensors += sum(isinstance(item, TensorInfo) for item in state.values())
    notices = [*contents.notices, *target.notices, *contents.run_config.notices, *_cautions(contents, target)]
    return WriteReport(store.url(), paths.FORMAT, tensors, written, notices)


def _weight_files(contents: NanotronContents, target: OutputTopology, window: int) -> Iterator[OutputFile]:
    version = Version(contents.dialect.version)

    def weight_file(parameter: str, rank: Rank | None, metadata: Mapping[str, str]) -> OutputFile:
        tensor = contents.weights[parameter]
        layout = target.shard(parameter, rank.tp if rank else 0)
        shard = StreamedTensor(
            tensor.dtype, layout.shape, partial(contents.source.stream, tensor, layout, window)
        )
        return safetensors_file(
            paths.weight_path(parameter, rank, target.sizes), {paths.WEIGHT_KEY: shard}, metadata
        )

    for parameter, rule in target.rules.items():
        if rule is None:
            yield weight_file(parameter, None, {})
            continue
        for tp in range(target.sizes.tp):
            place = TensorMetadata(version, target.pairs(parameter, rule, tp), target.shape(parameter))
            yield weight_file(parameter, Rank(target.stages[parameter], tp=tp), place.to_str_dict())


def _run_config(contents: NanotronContents, target: OutputTopology) -> Iterator[OutputFile]:
    if paths.RUN_CONFIG not in contents.source.catalogue.attachments:
        return
    config = contents.run_config
    config.resize(target.sizes)
    if contents.groups is not None or config.number(_ZERO_STAGE) is not None:
        config.set(_ZERO_STAGE, int(target.zero))
    # nanotron pads this number by itself, and first checks it against that of its data.
    tokens = target.vocabulary.tokens
    if tokens and (
        config.number(VOCAB_SIZE) is not None or tokens != contents.model.config.get("vocab_size")
    ):
        config.set(VOCAB_SIZE, tokens)
    yield small_file(paths.RUN_CONFIG, config.encode())


def _model_config(contents: NanotronContents, target: OutputTopology) -> OutputFile:
    config = dict(contents.model.config)
    if target.vocabulary.rows:
        config["vocab_size"] = target.vocabulary.rows  # here, nanotron itself saves the padded number
    return small_file(paths.MODEL_CONFIG, json.dumps(config).encode())


def _metadata(contents: NanotronContents, target: OutputTopology) -> OutputFile:
    try:
        data = encode_metadata(contents.dialect, target.sizes, contents.progress, contents.custom)
    except (TypeError, ValueError) as error:
        raise UsageError(f"nanotron keeps metadata as plain JSON, and this is not: {error}") from None
    return small_file(paths.METADATA, data)


def _cautions(contents: NanotronContents, target: OutputTopology) -> Iterator[str]:
    if target.zero and target.sizes.dp > 1 and contents.has_masters and contents.dialect.version == "1.5":
        yield (
            "since June 2025, nanotron loads but cannot train ZeRO-1 with accumulate_grad_in_fp32 at a dp "
            "above 1; if yours raises NotImplementedError, write ZeRO-0 instead"
        )
