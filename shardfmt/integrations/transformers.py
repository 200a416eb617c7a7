"""transformers' `Trainer`, with shardfmt checkpoints."""

from __future__ import annotations

import copy
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import shardfmt as sf
from shardfmt.integrations import _folders, _quantized
from shardfmt.integrations._advice import leniency_is
from shardfmt.integrations._contents import top_level_keys
from shardfmt.integrations._requirements import importing, require_hooks
from shardfmt.integrations._saver import Saver

with importing("transformers"):
    import accelerate  # noqa: F401  (the Trainer needs it, but says so only when it is built)
    from transformers import Trainer as StockTrainer
    from transformers import TrainerCallback
    from transformers.trainer_jit_checkpoint import JITCheckpointCallback
    from transformers.trainer_utils import rotate_checkpoints
    from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

__all__ = ["Trainer"]

logger = logging.getLogger(__name__)

require_hooks(
    StockTrainer,
    [
        "_finalize_training",
        "_get_output_dir",
        "_load_best_model",
        "_load_from_checkpoint",
        "_load_optimizer_and_scheduler",
        "_load_rng_state",
        "_save_checkpoint",
        "_save_optimizer_and_scheduler",
        "_save_rng_state",
        "_save_scaler",
    ],
    tested="transformers 5.27",
)

_TRAINER_STATE = "trainer_state.json"
_UNFINISHED = "shardfmt-unfinished"
"""A file that is in a new folder until our commit, since all else there may look like a stock checkpoint."""
_STOCK_WEIGHTS = ["model*.safetensors*", "pytorch_model*", "adapter_model.*"]
_STOCK_FILES = [*_STOCK_WEIGHTS, "optimizer*", "scheduler.pt", "scaler.pt", "rng_state*.pth"]


class Trainer(StockTrainer):
    """`transformers.Trainer`, whose `checkpoint-N` folders are shardfmt checkpoints.

    Each rank writes its own shards, and a run resumes on any number of ranks, under DDP or FSDP. Checkpoints
    of the stock Trainer still resume, and `save_model` still writes an ordinary Hugging Face folder. To
    combine it with another subclass, name this class first: `class Mine(Trainer, Seq2SeqTrainer)`.

    Args:
        asynchronous: Write checkpoints in the background. `train` waits for the last before it returns.
        args, kwargs: Those of `transformers.Trainer`.

    Raises:
        UsageError: With DeepSpeed, XLA or SageMaker, whose state is not in torch's objects; with
            `save_on_each_node`; and with a `hub_strategy` that pushes the weights of each checkpoint.

    Example:
        ```python
        trainer = Trainer(model=model, args=arguments, train_dataset=data, asynchronous=True)
        trainer.train(resume_from_checkpoint=True)
        ```
    """

    def __init__(self, *args: Any, asynchronous: bool = False, **kwargs: Any) -> None:
        self._saver = Saver(asynchronous)
        self._in_checkpoint = False
        self._stand_ins: dict[str, str] = {}
        """For a folder that `_local_folder` made, the checkpoint that it stands for."""
        super().__init__(*args, **kwargs)

        if self.is_deepspeed_enabled or is_torch_xla_available() or is_sagemaker_mp_enabled():
            raise sf.UsageError(
                "shardfmt's Trainer does not save the state of DeepSpeed, XLA or SageMaker's model "
                "parallelism; use transformers.Trainer with those"
            )
        if self.args.save_on_each_node:
            raise sf.UsageError(
                "each rank writes a part of a shardfmt checkpoint, so leave out save_on_each_node, and put "
                "output_dir where all nodes share it"
            )
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            raise sf.UsageError(
                "this hub_strategy pushes the Hugging Face weights of each checkpoint, and a shardfmt "
                'checkpoint has none; set hub_strategy="end"'
            )
        if self.args.enable_jit_checkpoint:
            self.add_callback(_SaveWhenTerminated(self.pop_callback(JITCheckpointCallback)))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train, as the stock method does.

        Args:
            resume_from_checkpoint: A checkpoint's folder or URI, or True for the newest in `output_dir`
                whose save has finished.
        """
        self._saver.wait()
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _latest_checkpoint(self.args.output_dir)
        with self._local_folder(resume_from_checkpoint) as folder:
            result = super().train(folder, *args, **kwargs)
        self._saver.wait()
        return result

    # Saving. The stock `_save_checkpoint` runs first, for its bookkeeping and its small files, with the
    # methods that write tensors turned off. Our commit comes last, and so covers the whole folder.

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        self._saver.wait()
        run_folder = self._get_output_dir(trial=trial)
        folder = os.path.join(run_folder, f"checkpoint-{self.state.global_step}")

        attachments, outdated = {}, None
        if self.args.should_save:
            # Listed now, since weights that a subclass is about to write must stay.
            outdated = [*_folders.entries(folder, _STOCK_FILES), _UNFINISHED]
            if not _is_finished(folder):
                _folders.write_file(os.path.join(folder, _UNFINISHED), b"")
            attachments = self._write_configs(folder)
        with self._tensors_and_rotation_off():
            super()._save_checkpoint(model, trial)
        if self.args.should_save:
            attachments[_TRAINER_STATE] = Path(folder, _TRAINER_STATE).read_bytes()

        state: dict[str, Any] = {"model": self.model}
        if not self.args.save_only_model:
            state.update(self._optimizer_state(), rng=sf.RandomState())
        skip_frozen = _frozen_weights_are_the_base_model(self._bare_model())
        with _quantized.scales_hidden([self.model] if skip_frozen else []):
            self._saver.save(
                state, folder, replaces=outdated, attachments=attachments, skip_frozen=skip_frozen
            )
        if self.args.should_save and self.args.save_total_limit:
            best = self.state.best_model_checkpoint
            self._saver.after_commit(partial(_rotate, run_folder, self.args.save_total_limit, best))

    @contextmanager
    def _tensors_and_rotation_off(self) -> Iterator[None]:
        limit = self.args.save_total_limit
        self._in_checkpoint, self.args.save_total_limit = True, None
        try:
            yield
        finally:
            self._in_checkpoint, self.args.save_total_limit = False, limit

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write an ordinary Hugging Face folder, as the stock method does."""
        if not self._in_checkpoint:
            super().save_model(output_dir, _internal_call=_internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._in_checkpoint:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._in_checkpoint:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._in_checkpoint:
            super()._save_rng_state(output_dir)

    def _write_configs(self, folder: str) -> dict[str, bytes]:
        """Write what a Hugging Face folder has beside its weights, and return those files by name."""
        tokenizer = self.processing_class
        if tokenizer is None:
            tokenizer = getattr(self.data_collator, "tokenizer", None)
        # A folder of their own tells these files from what an earlier save left in `folder`.
        with tempfile.TemporaryDirectory() as scratch:
            _save_model_configs(self._bare_model(), scratch)
            if tokenizer is not None:
                tokenizer.save_pretrained(scratch)
            shutil.copytree(scratch, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
            files = {file.name: file.read_bytes() for file in Path(scratch).iterdir() if file.is_file()}
        torch.save(self.args, os.path.join(folder, "training_args.bin"))
        return files

    def _bare_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def _optimizer_state(self) -> dict[str, Any]:
        state = {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        if self.accelerator.scaler is not None:
            state["scaler"] = self.accelerator.scaler
        return state

    # Loading. The stock Trainer calls these one by one, each when its objects are ready.

    @contextmanager
    def _local_folder(self, checkpoint: Any) -> Iterator[Any]:
        """A folder for the stock `train`, which reads `trainer_state.json` with a plain `open`.

        The attached copy of that file is the one that was committed. Where the loose copy is absent or
        differs, as in a bucket or after a reshard, a temporary folder stands in for the checkpoint.
        """
        if not checkpoint:
            yield None
            return
        checkpoint = os.path.expanduser(checkpoint)
        if Path(checkpoint, _UNFINISHED).exists() and not _is_finished(checkpoint):
            raise sf.NotFoundError(
                f"the save to {checkpoint} did not finish. Pass resume_from_checkpoint=True, which takes the "
                "newest that did"
            )
        if not _is_stock_checkpoint(checkpoint):
            checkpoint = sf.open(checkpoint).path  # a run folder stands for its latest step
        if _is_stock_checkpoint(checkpoint):
            yield checkpoint
            return

        attachments = sf.open(checkpoint).attachments
        if _TRAINER_STATE not in attachments:
            raise sf.UsageError(
                f"{checkpoint} has no {_TRAINER_STATE}, so a Trainer did not save it. To start from its "
                'weights, call shardfmt.load({"model": model}, path) before you train'
            )
        committed = attachments[_TRAINER_STATE]
        loose = Path(checkpoint, _TRAINER_STATE)
        if loose.is_file() and loose.read_bytes() == committed:
            yield checkpoint
            return
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, _TRAINER_STATE).write_bytes(committed)
            self._stand_ins[folder] = checkpoint
            try:
                yield folder
            finally:
                del self._stand_ins[folder]

    def _ours(self, checkpoint: str | None) -> str | None:
        """Where shardfmt is to load `checkpoint` from, or None to leave it to the stock method."""
        if checkpoint is None or _is_stock_checkpoint(checkpoint):
            return None
        return self._stand_ins.get(checkpoint, checkpoint)

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: torch.nn.Module | None = None
    ) -> None:
        path = self._ours(resume_from_checkpoint)
        if path is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self._load_weights(self.model if model is None else model, path)

    def _load_best_model(self) -> None:
        self._saver.wait()
        path = self._ours(self.state.best_model_checkpoint)
        if path is None:
            super()._load_best_model()
        else:
            self._load_weights(self.model, path)

    def _load_weights(self, model: torch.nn.Module, path: str) -> None:
        # The stock Trainer converts dtypes too, and FSDP's mixed precision keeps a bf16 model in fp32.
        with leniency_is("load the weights with shardfmt.load, which has them, and train without resuming"):
            _quantized.load({"model": model}, path, cast=True)
        logger.info("loaded the model from %s", path)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        path = self._ours(checkpoint)
        if path is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        saved = top_level_keys(sf.open(path))
        if "optimizer" not in saved:
            logger.warning("%s holds only the model, so the optimizer and the scheduler start afresh", path)
            return
        state = self._optimizer_state()
        if "scaler" not in saved:  # the run has changed to fp16
            state.pop("scaler", None)
        # The model is loaded already. It is here to give the optimizer's parameters their names.
        sf.load({"model": self.model, **state}, path, exclude="model", cast=True)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        path = self._ours(checkpoint)
        if path is None:
            super()._load_rng_state(checkpoint)
        elif "rng" in top_level_keys(sf.open(path)):
            report = sf.load({"rng": sf.RandomState()}, path, on_mesh_change="keep")
            if report.kept:
                logger.warning("the number of ranks has changed, so the random state of %s is not used", path)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        # From here on the stock Trainer deletes checkpoints, and tells callbacks that the run is over.
        self._saver.wait()
        return super()._finalize_training(*args, **kwargs)


class _SaveWhenTerminated(TrainerCallback):
    """Stands in for the callback of `enable_jit_checkpoint`, which saves and stops after a SIGTERM.

    That one lets each rank save at whichever point of a step it notices the signal. Our ranks save together,
    so they agree on it at the end of a step.
    """

    def __init__(self, stock_callback: Any) -> None:
        self._stock_callback = stock_callback

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        manager = self._stock_callback.jit_manager
        requested = torch.tensor(int(manager.is_checkpoint_requested), device=args.device)
        if dist.is_initialized():
            dist.all_reduce(requested, op=dist.ReduceOp.MAX)
        if requested.item():
            manager.is_checkpoint_requested = False
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False  # it would come before the save, and time is short

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._stock_callback.on_train_end(*args, **kwargs)  # gives the signal back to its former handler


def _is_stock_checkpoint(folder: str) -> bool:
    """Whether `folder` has files that the stock Trainer wrote, and no checkpoint of ours."""
    if _folders.is_uri(folder) or _folders.entries(folder, [_folders.MANIFEST, _UNFINISHED]):
        return False
    if _folders.entries(folder, [*_STOCK_FILES, "global_step*"]):  # the last is DeepSpeed's
        return True
    return any(Path(folder).glob("*/adapter_model.*"))  # PEFT keeps named adapters in subfolders


def _is_finished(folder: str) -> bool:
    """Whether a save to `folder` has finished, of either kind. The stock Trainer writes its state last."""
    found = _folders.entries(folder, [_folders.MANIFEST, _TRAINER_STATE, _UNFINISHED])
    return _folders.MANIFEST in found or found == [_TRAINER_STATE]


def _checkpoint_folders(run_folder: str) -> list[str]:
    """The `checkpoint-N` folders, by their step."""
    names = [name for name in _folders.entries(run_folder) if re.fullmatch(r"checkpoint-\d+", name)]
    names.sort(key=lambda name: int(name.removeprefix("checkpoint-")))
    return [os.path.join(run_folder, name) for name in names]


def _latest_checkpoint(run_folder: str) -> str:
    for folder in reversed(_checkpoint_folders(run_folder)):
        if _is_finished(folder):
            return folder
        logger.warning("passing over %s, whose save did not finish", folder)
    # Scripts catch the stock Trainer's ValueError to start afresh, and UsageError is one.
    raise sf.UsageError(
        f"No valid checkpoint found in output directory ({run_folder}). To start a new run, leave out "
        "resume_from_checkpoint"
    )


def _rotate(run_folder: str, limit: int, best: str | None) -> None:
    """Apply `save_total_limit`. The remains of a killed save must not take the place of a checkpoint."""
    for folder in _checkpoint_folders(run_folder):
        if not _is_finished(folder) and not _is_stock_checkpoint(folder):
            _folders.remove(folder)
    rotate_checkpoints(run_folder, save_total_limit=limit, best_model_checkpoint=best, use_mtime=True)


def _is_peft_model(model: Any) -> bool:
    return hasattr(model, "peft_config") and hasattr(model, "get_base_model")


def _save_model_configs(model: Any, folder: str) -> None:
    """Write the configs as `save_pretrained` would, which cannot be told to leave out the weights."""
    if _is_peft_model(model):
        for name, config in model.peft_config.items():
            config = copy.deepcopy(config)
            config.inference_mode = True
            config.save_pretrained(folder if name == "default" else os.path.join(folder, name))
    elif hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.dtype = getattr(model, "dtype", config.dtype)
        config.save_pretrained(folder)
        if getattr(model, "generation_config", None) is not None:
            model.generation_config.save_pretrained(folder)


def _frozen_weights_are_the_base_model(model: Any) -> bool:
    """Whether this is a PEFT model that can be saved without its frozen weights.

    PEFT saves some frozen weights too, such as an inactive adapter or a resized embedding. The base model
    cannot supply those, so then everything is saved.
    """
    if not _is_peft_model(model):
        return False
    from peft import get_peft_model_state_dict

    live = model.state_dict(keep_vars=True)
    for adapter in model.peft_config:
        for tensor in get_peft_model_state_dict(model, dict(live), adapter).values():
            if isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad:
                return False
    return True
