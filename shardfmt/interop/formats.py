"""The table of other programs' formats. A new format is one folder of code and one entry here.

Readers are named by text, so that none is imported until a folder looks like its own, and so that a reader
can itself open whatever lies inside its folder.
"""

import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.format.manifest import MANIFEST
from shardfmt.storage import Listing, Store


@dataclass(frozen=True)
class ForeignFormat:
    """How to recognise and open one format.

    Patterns are regular expressions that match a whole name in a folder, where a subfolder's name ends in
    `/`. Functions are given as `module:function`, with the module's name relative to this package.
    """

    name: str
    title: str
    """What a message calls such a folder. `{}` stands for the file that marks it."""
    markers: str
    """A folder with such a name in it may be of this format."""
    open: str
    """`(store, listing) -> Source`."""
    detect: str | None = None
    """`(listing) -> bool`, where a marker alone does not decide."""
    commit: str | None = None
    """The file that is written last, so that a folder with it is whole. By default, any marker."""
    begins_as: str | None = None
    """The format that such a folder seems to have while it is still being written."""
    rivals: str | None = None
    """Files that would be read with an output in the same folder, or in its place.

    By default, the markers.
    """
    pointers: tuple[str, ...] = ()
    """Files of a run folder that hold the number or the folder of the latest step."""
    steps: str | None = None
    """The checkpoints in a run folder, with the step as the first group.

    It is matched without a final `/`.
    """
    saved_step: str | None = None
    """`(store) -> int | None`: the step of a checkpoint whose name matches `steps` without giving one."""
    shard_files: str | None = None
    """Files that may be one shard of a checkpoint, matched as `folder/name`."""
    shard: str | None = None
    """`(source, name) -> str | None`: why such a file is only a shard. By default, every match is one."""
    usual: Mapping[str, str] = field(default_factory=dict)
    """What its writer saves as a rule, though a folder opens without it: each name, with its pattern."""
    unrecorded: str = ""
    """The files that only some such folders have, and whose loss therefore nothing shows."""

    def marker_in(self, listing: Listing) -> str | None:
        """The name that shows a folder to be of this format, or None."""
        marker = first_match(self.markers, listing)
        if marker is not None and self.detect is not None and not _function(self.detect)(listing):
            return None
        return marker

    def open_folder(self, store: Store, listing: Listing) -> Source:
        source: Source = _function(self.open)(store, listing)
        return source

    def step_inside(self, checkpoint: Store) -> int | None:
        """The step that a checkpoint records, or None if this format has no way to tell."""
        if self.saved_step is None:
            return None
        step: int | None = _function(self.saved_step)(checkpoint)
        return step

    def why_a_shard(self, source: Source, name: str) -> str | None:
        """Why the file `name`, opened alone as `source`, is one shard of such a checkpoint, or None."""
        folder = source.store.split()[1]
        if self.shard_files is None or not re.fullmatch(self.shard_files, f"{folder}/{name}"):
            return None
        if self.shard is None:
            return f"{name} is one of several files that belong together; name the checkpoint's folder"
        reason: str | None = _function(self.shard)(source, name)
        return reason


_CONFIG = {"config.json or adapter_config.json": r"(adapter_)?config\.json"}

# The first that fits is taken, so a format comes before any that it contains.
FORMATS = (
    ForeignFormat(
        "transformers",
        "a checkpoint of transformers' Trainer",
        markers=r"trainer_state\.json|optimizer\.pt|rng_state(_\d+)?\.pth",
        detect="trainers.accelerate:has_weights",
        open="trainers.accelerate:open_trainer",
        commit=r"trainer_state\.json",
        begins_as="hf",
        rivals=r"pytorch_model_fsdp\.bin",
        steps=r"checkpoint-(\d+)",
        usual={
            **_CONFIG,
            "optimizer.*": r"optimizer.*|latest",  # `latest` leads to DeepSpeed's files
            "scheduler.pt": r"scheduler\.pt|latest",
            "rng_state.pth": r"rng_state(_\d+)?\.pth",
            "trainer_state.json": r"trainer_state\.json",
            "training_args.bin": r"training_args\.bin",
        },
        unrecorded=(
            "scaler.pt, generation_config.json, a tokenizer's file, the last rank's rng_state_*.pth, or "
            "one of FSDP's two copies of the weights (model.safetensors, pytorch_model_fsdp*)"
        ),
    ),
    ForeignFormat(
        "accelerate",
        "a checkpoint of Accelerate",
        markers=r"random_states_\d+\.pkl|pytorch_model_fsdp_\d+/|pytorch_model_fsdp_.*rank\d+\.bin",
        open="trainers.accelerate:open_accelerate",
        commit=r"random_states_\d+\.pkl",
        begins_as="hf",
        steps=r"checkpoint_(\d+)",
        usual={
            "*model.*": r"(?!optimizer).*/|(pytorch_|adapter_)?model(_fsdp|[.-]).*|pytorch_lora_weights\..*",
            "optimizer.bin": r"optimizer(\.bin|_0/|.*rank.*)|latest",
            "random_states_0.pkl": r"random_states_\d+\.pkl",
        },
        unrecorded=(
            "scheduler.bin, scaler.pt, a sampler's or data loader's file, custom_checkpoint_*.pkl, a further "
            "*model_*, optimizer_* or scheduler_*, or the last rank's random_states_*.pkl"
        ),
    ),
    ForeignFormat(
        "lightning",
        "a Lightning checkpoint",
        markers=r"meta\.pt",
        detect="trainers.lightning:is_sharded",
        open="trainers.lightning:open_lightning",
        begins_as="dcp",
        steps=r"(?:.*(?<![a-z_])step=(\d+).*|[^.].*)\.ckpt",
        saved_step="trainers.lightning:saved_step",
        usual={"meta.pt": r"meta\.pt"},
    ),
    ForeignFormat(
        "diffusers",
        "a diffusers pipeline",
        markers=r"model_index\.json",
        open="trainers.models:open_pipeline",
        unrecorded="a tokenizer_config.json, scheduler_config.json or other file of a part without weights",
    ),
    ForeignFormat(
        "nanotron",
        "a nanotron checkpoint",
        markers=r"checkpoint_metadata\.json|model/",
        detect="nanotron.reader:is_nanotron",
        open="nanotron.reader:open_nanotron",
        commit=r"model_config\.json",
        rivals=r"checkpoint_metadata\.json",
        pointers=("latest.txt",),
        steps=r"(\d+)",
        shard_files=r"(optimizer|lr_scheduler)/\1_pp-\d+-of-\d+_.*\.pt",
        usual={"optimizer/": "optimizer/", "lr_scheduler/": "lr_scheduler/", "config.yaml": r"config\.yaml"},
    ),
    ForeignFormat(
        "megatron",
        "a Megatron checkpoint",
        markers=r"metadata\.json|common\.pt|mp_rank_[0-9_]+/",
        detect="megatron.read:is_megatron",
        open="megatron.read:open_megatron",
        commit=r"metadata\.json|mp_rank_[0-9_]+/",
        rivals=r"common\.pt",
        pointers=("latest_checkpointed_iteration.txt",),
        steps=r"iter_(\d+)",
        shard_files=r".*/(model_optim_rng|distrib_optim)\.pt",
        shard="megatron.read:why_a_shard",
    ),
    ForeignFormat(
        "dcp",
        "a DCP checkpoint",
        markers=r"\.metadata",
        open="dcp.read:open_dcp",
        rivals=r"\.metadata|.*\.distcp",
        steps=r"step[-_](\d+)",
    ),
    ForeignFormat(
        "hf",
        "the weights {}",
        markers=r"(adapter|diffusion_pytorch)_model([.-].*)?\.(safetensors|bin)",
        detect="trainers.models:has_model",
        open="trainers.models:open_model",
        commit=r".*\.index(\.\w+)?\.json|(adapter|diffusion_pytorch)_model(\.\w+)?\.(safetensors|bin)",
        rivals=r".*\.safetensors",
        usual=_CONFIG,
    ),
    ForeignFormat(
        "hf",
        "the weights {}",
        # A trainer leaves other `.bin` files, such as its arguments, beside those of the model.
        markers=r"pytorch_model.*\.bin|[^.].*\.(safetensors|(safetensors|bin)\.index\.json)",
        open="hf.read:open_hf",
        commit=r".*\.index\.json|(pytorch_)?model\.(safetensors|bin)",
        rivals=r".*\.(safetensors|index\.json)",
        shard_files=r".*-\d{1,6}-of-(?!0*1\.)\d{1,6}(\.\w+)?\.(safetensors|bin)",
        usual=_CONFIG,
    ),
    ForeignFormat(
        "deepspeed",
        "a DeepSpeed checkpoint",
        markers=r"(.*mp_rank_\d+_|layer_\d+-.*)(model|optim)_states\.pt",
        open="deepspeed.read:open_deepspeed",
        pointers=("latest", "latest_universal"),
        steps=r"global_step(\d+)",
        shard_files=r".*",  # a file that was renamed is still known by what it holds
        shard="deepspeed.lone_file:why_a_shard",
        unrecorded="a pipeline's layer_*-model_states.pt with only tied or untrained weights",
    ),
    ForeignFormat(
        "fsdp",
        "the files of single ranks, such as {}",
        markers=r".*rank[-_]?\d.*\.(pt|pth|bin|ckpt)|metadata\.pkl|model_0\.pt",
        detect="rank_files.read:has_rank_files",
        open="rank_files.read:open_rank_files",
        rivals=r"metadata\.pkl",
        steps=r"global_step_(\d+)",
        shard_files=r".*/([^/]*rank[-_]?\d[^/]*|consolidated\.\d\d\.pth)",
        shard="rank_files.read:why_a_shard",
    ),
)

RUN_POINTERS = tuple(pointer for format in FORMATS for pointer in format.pointers)
"""The files by which other programs' run folders name their latest step."""


def _function(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name.removeprefix(f'{__package__}.')}")


def first_match(pattern: str, listing: Listing) -> str | None:
    """The first name in a folder that matches one of the table's patterns."""
    names = [*listing.files, *(f"{folder}/" for folder in listing.folders)]
    return next(filter(re.compile(pattern).fullmatch, names), None)


def format_of(listing: Listing) -> ForeignFormat | None:
    """The format of a folder that is one checkpoint."""
    return next((format for format in FORMATS if format.marker_in(listing)), None)


def is_marker(name: str) -> bool:
    """Whether a file of this name would be read with an output in the same folder, or in its place."""
    if name == MANIFEST or name in RUN_POINTERS:
        return True
    return any(re.fullmatch(format.rivals or format.markers, name) for format in FORMATS)


def commit_file(listing: Listing) -> str | None:
    """The file that a copy of this foreign checkpoint must get last, since it makes the folder look whole."""
    format = format_of(listing)
    if format is None:
        return None
    files = Listing(listing.files, [])
    return first_match(format.commit or format.markers, files) or first_match(format.markers, files)
