"""Writes the folder that nanotron would have saved at other sizes, so that it resumes with no merging."""

import json
from collections.abc import Iterator, Mapping
from functools import partial

from packaging.version import Version

from shardfmt.engine.job import Job, WriteReport
from shardfmt.engine.output import OutputFile, small_file, write_folder
from shardfmt.engine.source import Source
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.metadata import TensorMetadata
from shardfmt.format.safetensors import encode_header
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.contents import Contents
from shardfmt.interop.nanotron.metadata import encode_metadata
from shardfmt.interop.nanotron.paths import Rank
from shardfmt.interop.nanotron.target import Target
from shardfmt.interop.nanotron.write_optimizer import has_masters, optimizer_files, scheduler_files
from shardfmt.layout import Layout
from shardfmt.storage import Buffer, Store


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
    contents = Contents(source)
    target = Target(contents, sizes, zero, vocab_size)
    files = [
        *_weight_files(contents, target, job.budget.window),
        *optimizer_files(contents, target, job.budget.window),
        *scheduler_files(contents, target),
        *_run_config(contents, target),
        _metadata(contents, target),
        _model_config(contents, target),  # last, since nanotron recognises a checkpoint by it
    ]
    written = write_folder(job, store, files, overwrite)
    states = sum(isinstance(item, TensorInfo) for entry in contents.state.values() for item in entry.values())
    notices = [*contents.notices, *target.notices, *contents.run_config.notices, *_cautions(contents, target)]
    return WriteReport(store.url(), paths.FORMAT, len(contents.weights) + states, written, notices)


def _weight_files(contents: Contents, target: Target, window: int) -> Iterator[OutputFile]:
    version = Version(contents.dialect.version)

    def chunks(header: bytes, tensor: TensorInfo, layout: Layout) -> Iterator[Buffer]:
        yield header
        yield from contents.source.stream(tensor, layout, window)

    for parameter, tensor in contents.weights.items():
        rule = target.rules[parameter]
        for tp in range(target.sizes.tp if rule else 1):
            layout, rank, metadata = target.shard(parameter, tp), None, {}
            if rule:
                rank = Rank(target.homes[parameter], tp=tp)
                pairs = target.pairs(parameter, rule, tp)
                metadata = TensorMetadata(version, pairs, target.shape(parameter)).to_str_dict()
            header = encode_header([(paths.WEIGHT_KEY, tensor.dtype, layout.shape)], metadata)
            size = len(header) + layout._numel * tensor.dtype.itemsize
            path = paths.weight_path(parameter, rank, target.sizes)
            yield OutputFile(path, size, partial(chunks, header, tensor, layout))


def _run_config(contents: Contents, target: Target) -> Iterator[OutputFile]:
    if paths.RUN_CONFIG not in contents.source.catalogue.attachments:
        return
    config = contents.run_config
    config.resize(target.sizes)
    config.set("optimizer.zero_stage", int(target.zero))
    if _new_vocabulary(contents, target):
        config.set("model.model_config.vocab_size", target.vocabulary)
    yield small_file(paths.RUN_CONFIG, config.encode())


def _new_vocabulary(contents: Contents, target: Target) -> bool:
    return target.vocabulary not in (0, contents.model.config.get("vocab_size"))


def _model_config(contents: Contents, target: Target) -> OutputFile:
    config = contents.model.config
    changed = {"vocab_size": target.vocabulary} if _new_vocabulary(contents, target) else {}
    return small_file(paths.MODEL_CONFIG, json.dumps(config | changed).encode())


def _metadata(contents: Contents, target: Target) -> OutputFile:
    try:
        data = encode_metadata(contents.dialect, target.sizes, contents.progress, contents.custom)
    except (TypeError, ValueError) as error:
        raise UsageError(f"nanotron keeps metadata as plain JSON, and this is not: {error}") from None
    return small_file(paths.METADATA, data)


def _cautions(contents: Contents, target: Target) -> Iterator[str]:
    if target.zero and target.sizes.dp > 1 and has_masters(contents) and contents.dialect.version == "1.5":
        yield (
            "since June 2025, nanotron loads but cannot train ZeRO-1 with accumulate_grad_in_fp32 at a dp "
            "above 1; if yours raises NotImplementedError, write ZeRO-0 instead"
        )
