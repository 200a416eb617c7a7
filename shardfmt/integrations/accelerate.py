"""Accelerate's `Accelerator`, with shardfmt checkpoints."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import shardfmt as sf
from shardfmt.integrations import _folders, _quantized
from shardfmt.integrations._advice import leniency_is
from shardfmt.integrations._contents import needs_every_rank, top_level_keys
from shardfmt.integrations._folders import AnyPath
from shardfmt.integrations._requirements import importing, require_hooks
from shardfmt.integrations._saver import Saver

with importing("accelerate"):
    from accelerate import Accelerator as StockAccelerator
    from accelerate import DistributedType
    from accelerate.data_loader import SeedableRandomSampler

__all__ = ["Accelerator"]

logger = logging.getLogger(__name__)

_TESTED = "accelerate 1.16"
require_hooks(StockAccelerator, ["end_training", "load_state", "save_state"], tested=_TESTED)

# An Accelerator keeps what it has prepared in these attributes, and has no public way to list it.
_REGISTRIES = [
    "_custom_objects",
    "_dataloaders",
    "_load_model_state_pre_hook",
    "_models",
    "_optimizers",
    "_save_model_state_pre_hook",
    "_schedulers",
]
_STOCK_LAST_FILE = "random_states_0.pkl"
_STOCK_WEIGHTS = ["model.safetensors", "model_[0-9]*.safetensors", "pytorch_model*"]
_STOCK_STATE = [
    "custom_checkpoint_*.pkl",
    "dl_state_dict*.bin",
    "optimizer*.bin",
    "optimizer_[0-9]",
    "random_states_*.pkl",
    "sampler*.bin",
    "scaler.pt",
    "scheduler*.bin",
]


class Accelerator(StockAccelerator):
    """`accelerate.Accelerator`, whose `save_state` and `load_state` use shardfmt.

    Each rank writes its own shards, and a run resumes on any number of ranks, under DDP or FSDP. Folders that
    the stock `save_state` wrote still load.

    Args:
        asynchronous: Write checkpoints in the background. The next `save_state`, `load_state` or
            `end_training` waits for the commit, and raises its error.
        args, kwargs: Those of `accelerate.Accelerator`.

    Raises:
        UsageError: With DeepSpeed, Megatron-LM or XLA, whose state is not in torch's objects, and with
            `save_on_each_node`.

    Example:
        ```python
        accelerator = Accelerator()
        model, optimizer = accelerator.prepare(model, optimizer)
        accelerator.save_state("s3://bucket/run/step-100")
        ```
    """

    def __init__(self, *args: Any, asynchronous: bool = False, **kwargs: Any) -> None:
        self._saver = Saver(asynchronous)
        super().__init__(*args, **kwargs)
        require_hooks(self, _REGISTRIES, tested=_TESTED)
        kind = self.distributed_type
        if kind in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA):
            raise sf.UsageError(
                f"shardfmt's Accelerator does not save the state of {kind.value}; "
                "use accelerate.Accelerator with it"
            )
        if self.project_configuration.save_on_each_node:
            raise sf.UsageError(
                "each rank writes a part of a shardfmt checkpoint, so leave out save_on_each_node, and save "
                "to a folder that all nodes share or to a URI"
            )

    def save_state(self, output_dir: AnyPath | None = None, safe_serialization: bool = True) -> AnyPath:
        """Save all that was prepared or registered, and the random state. Every rank calls it.

        Args:
            output_dir: A folder or a URI. With `automatic_checkpoint_naming` it is not used.
            safe_serialization: Has no effect, since nothing is ever pickled.

        Returns:
            The checkpoint's folder as a `Path`, or its URI.
        """
        self._saver.wait()
        project = self.project_configuration
        folder = self._next_folder() if project.automatic_checkpoint_naming else output_dir
        if folder is None:
            raise sf.UsageError("save_state needs an output_dir, or automatic_checkpoint_naming")

        replaces = None
        if not _folders.is_uri(folder):
            folder = Path(folder).expanduser()
            folder.mkdir(parents=True, exist_ok=True)  # for the hooks, and for the caller's own files
            if self.is_main_process:
                # A hook may write weights under these very names, and those must stay.
                replaces = _STOCK_STATE if self._save_model_state_pre_hook else _STOCK_STATE + _STOCK_WEIGHTS
        if self._save_model_state_pre_hook:
            self._run_save_hooks(str(folder))

        state = self._state()
        if not self.is_main_process:
            state = {key: item for key, item in state.items() if needs_every_rank(item)}
        surplus = []
        if project.automatic_checkpoint_naming and project.total_limit is not None and self.is_main_process:
            # Chosen now, since after the commit another rank's hook may have begun the next folder.
            surplus = _surplus_folders(self._run_folder(), str(folder), project.total_limit)
        self._saver.save(state, folder, replaces=replaces)
        for old in surplus:
            self._saver.after_commit(partial(_folders.remove, old))
        project.iteration += 1
        return folder

    def load_state(
        self, input_dir: AnyPath | None = None, load_kwargs: dict[str, Any] | None = None, **options: Any
    ) -> None:
        """Load what `save_state` saved, or the stock method. Every rank calls it.

        Args:
            input_dir: A folder or a URI. By default, the newest of `automatic_checkpoint_naming` whose save
                has finished. The numbering then goes on from there.
            load_kwargs: For `torch.load`, and so only for a stock checkpoint.
            options: `strict=False` tolerates missing and unexpected keys. `map_location` has no effect on a
                shardfmt checkpoint, which loads into the tensors where they are.
        """
        self._saver.wait()
        folder = self._latest_folder() if input_dir is None else os.path.expanduser(input_dir)
        if _is_stock_checkpoint(folder):
            super().load_state(folder, load_kwargs, **options)
        else:
            self._load(folder, **options)

        project, number = self.project_configuration, _number(folder)
        if project.automatic_checkpoint_naming and number is not None:
            project.iteration = max(project.iteration, number + 1)

    def end_training(self) -> None:
        """Wait for a save in the background, and then end as the stock method does."""
        self._saver.wait()
        super().end_training()

    def _load(self, folder: str, strict: bool = True, map_location: object = None) -> None:
        saved = top_level_keys(sf.open(folder))
        saved_custom = [key for key in saved if key.startswith("custom_checkpoint_")]
        if len(saved_custom) != len(self._custom_objects):
            raise sf.MismatchError(
                f"{folder} holds {len(saved_custom)} objects of register_for_checkpointing, but "
                f"{len(self._custom_objects)} are registered; register the same objects, in the same order"
            )
        models = [] if self.distributed_type == DistributedType.FSDP else list(self._models)
        for hook in self._load_model_state_pre_hook.values():
            hook(models, folder)

        state = self._state()
        # As in Accelerate, a loader may be new, such as one for evaluation.
        new_loaders = [
            key for key in state if key.startswith(("sampler", "dl_state_dict")) and key not in saved
        ]
        if new_loaders:
            logger.warning("%s lacks %s, so those start afresh", folder, ", ".join(new_loaders))
        state = {key: item for key, item in state.items() if key not in new_loaders}
        with leniency_is("pass strict=False to load_state"):
            report = _quantized.load(
                state,
                folder,
                cast=True,  # as `load_state_dict` does
                allow_missing=not strict,
                allow_unused=not strict,
                on_mesh_change="keep",
            )
        self.step = state["step"]
        if report.kept:
            logger.warning(
                "the number of ranks has changed, so these start afresh: %s", ", ".join(report.kept)
            )

    def _run_save_hooks(self, folder: str) -> None:
        weights = []
        if self.distributed_type != DistributedType.FSDP:
            weights = [self.get_state_dict(model, unwrap=False) for model in self._models]
        for hook in self._save_model_state_pre_hook.values():
            hook(self._models, weights, folder)

    def _state(self) -> dict[str, Any]:
        """All that Accelerate saves, under the names of its files."""
        state: dict[str, Any] = {"rng": sf.RandomState(), "step": self.step}
        for kind, objects in (
            ("model", self._models),
            ("optimizer", self._optimizers),
            ("scheduler", self._schedulers),
        ):
            state.update({_numbered(kind, index): item for index, item in enumerate(objects)})
        if self.scaler is not None:
            state["scaler"] = self.scaler
        for index, item in enumerate(self._custom_objects):
            state[f"custom_checkpoint_{index}"] = item
        for index, loader in enumerate(self._dataloaders):
            sampler = loader.get_sampler() if hasattr(loader, "get_sampler") else None
            if isinstance(sampler, SeedableRandomSampler):
                state[_numbered("sampler", index)] = sf.PerRank(_SamplerSeed(sampler))
            if getattr(loader, "use_stateful_dataloader", False):
                state[_numbered("dl_state_dict", index)] = sf.PerRank(loader)
        return state

    def _run_folder(self) -> str:
        return _folders.join(self.project_dir, "checkpoints")

    def _next_folder(self) -> str:
        folder = _folders.join(self._run_folder(), f"checkpoint_{self.save_iteration}")
        if _is_finished(folder):
            raise sf.UsageError(
                f"{folder} already holds a checkpoint. Resume with load_state(), or set "
                "project_configuration.iteration to the number to go on from"
            )
        return folder

    def _latest_folder(self) -> str:
        if not self.project_configuration.automatic_checkpoint_naming:
            raise sf.UsageError("load_state needs an input_dir, or automatic_checkpoint_naming")
        for folder in reversed(_checkpoint_folders(self._run_folder())):
            if _is_finished(folder):
                return folder
            logger.warning("passing over %s, whose save did not finish", folder)
        raise sf.NotFoundError(f"{self._run_folder()} holds no finished checkpoint to resume from")


class _SamplerSeed:
    """The state of a `SeedableRandomSampler`, which Accelerate itself would pickle whole."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def state_dict(self) -> dict[str, int]:
        return {"initial_seed": self._sampler.initial_seed, "epoch": self._sampler.epoch}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._sampler.initial_seed = state["initial_seed"]
        self._sampler.set_epoch(state["epoch"])


def _numbered(kind: str, index: int) -> str:
    return f"{kind}_{index}" if index else kind


def _number(folder: str) -> int | None:
    """The N of a folder named `checkpoint_N`."""
    match = re.fullmatch(r"checkpoint_(\d+)", Path(folder).name)
    return int(match[1]) if match else None


def _checkpoint_folders(run_folder: str) -> list[str]:
    """The `checkpoint_N` folders, by their number."""
    numbered = {_number(name): name for name in _folders.entries(run_folder)}
    numbers = sorted(number for number in numbered if number is not None)
    return [_folders.join(run_folder, numbered[number]) for number in numbers]


def _is_stock_checkpoint(folder: str) -> bool:
    if _folders.is_uri(folder) or _folders.is_committed(folder):
        return False
    return bool(_folders.entries(folder, _STOCK_WEIGHTS + _STOCK_STATE))


def _is_finished(folder: str) -> bool:
    return bool(_folders.entries(folder, [_folders.MANIFEST, _STOCK_LAST_FILE]))


def _surplus_folders(run_folder: str, newest: str, limit: int) -> list[str]:
    """What `total_limit` deletes. The remains of a killed save must not take the place of a checkpoint."""
    older = [folder for folder in _checkpoint_folders(run_folder) if _number(folder) != _number(newest)]
    finished = [folder for folder in older if _is_finished(folder)]
    kept = list(reversed(finished))[: max(limit - 1, 0)]
    return [folder for folder in older if folder not in kept]
