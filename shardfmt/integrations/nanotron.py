"""nanotron's `DistributedTrainer`, with shardfmt checkpoints.

Import the class from here, or leave the training script as it is and launch it through this module:

    torchrun --nproc_per_node=8 -m shardfmt.integrations.nanotron run_train.py --config-file config.yaml
"""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import json
import logging
import re
import runpy
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import yaml

import shardfmt as sf
from shardfmt.integrations import _folders
from shardfmt.integrations._contents import top_level_keys
from shardfmt.integrations._requirements import importing, require_hooks
from shardfmt.integrations._saver import Saver

with importing("nanotron"):
    import nanotron.trainer as stock
    from nanotron.config import ExistingCheckpointInit
    from nanotron.trainer import DistributedTrainer as StockTrainer

__all__ = ["DistributedTrainer"]

logger = logging.getLogger("shardfmt.integrations.nanotron")  # `__name__` is "__main__" under the launcher

require_hooks(
    StockTrainer,
    [
        "_load_model_checkpoint",
        "post_init",
        "post_save_checkpoint",
        "post_train_step",
        "post_training",
        "pre_init",
        "pre_save_checkpoint",
        "save_checkpoint",
    ],
    tested="nanotron 0.4, or its commit 2411b022",
)

_LATEST = "latest.txt"
_STOCK_FILES = ["checkpoint_metadata.json", "lr_scheduler", "model", "optimizer", "random"]
_EMBEDDING = "*.token_embedding.weight"
_HEAD = "*.lm_head.pp_block.weight"


class DistributedTrainer(StockTrainer):
    """nanotron's trainer, saving shardfmt checkpoints where and when its config says.

    It resumes from those and from nanotron's own, at any tp, pp, dp and ZeRO stage. `checkpoints_path`,
    `resume_checkpoint_path` and `init_method.path` may be URIs.

    Args:
        asynchronous: Write checkpoints in the background. `latest.txt` and `post_save_checkpoint` follow
            the commit, and `train` waits for the last one.
        args, kwargs: Those of nanotron's `DistributedTrainer`.

    Raises:
        MismatchError: The checkpoint does not fit the model that the config describes.
        UsageError: The checkpoint has already reached `tokens.train_steps`.

    Example:
        ```python
        trainer = DistributedTrainer("config.yaml", asynchronous=True)
        trainer.train(get_dataloader(trainer))
        ```
    """

    def __init__(self, *args: Any, asynchronous: bool = False, **kwargs: Any) -> None:
        self._saver = Saver(asynchronous)
        self._training = False
        self._saved_step: int | None = None
        """The step that was last saved or resumed."""
        self._unannounced_step: int | None = None
        """A step that is saved, or on its way, and whose `post_save_checkpoint` has not run."""
        super().__init__(*args, **kwargs)

    # Resuming. nanotron is kept from seeing the checkpoint, so that it builds everything as for a new run and
    # reads nothing. The state is then loaded in one call, once the optimizer and the scheduler exist.

    def pre_init(self) -> None:
        checkpoints = self.config.checkpoints
        self._unpadded_vocabulary = self.model_config.vocab_size
        self._run_folder = _location(checkpoints.checkpoints_path)
        _folders.file_system(self._run_folder)  # if a URI's driver is missing, say so now
        if _folders.is_uri(self._run_folder) and getattr(self.config, "s3_upload", None) is not None:
            raise sf.UsageError("checkpoints_path is a URI, so there is nothing to upload; remove s3_upload")

        configured = checkpoints.resume_checkpoint_path
        self._resume_from = None if configured is None else _find_checkpoint(_location(configured))
        checkpoints.resume_checkpoint_path = None
        try:
            super().pre_init()
        finally:
            checkpoints.resume_checkpoint_path = configured

    def _load_model_checkpoint(self, model: Any) -> Any:
        self.init_checkpoint_path = None
        if self._resume_from is not None:
            return model
        init_method = self.config.model.init_method
        if isinstance(init_method, ExistingCheckpointInit):
            self._load({"model": model}, sf.open(_location(init_method.path)))
            return model
        return super()._load_model_checkpoint(model)

    def post_init(self) -> None:
        if self._resume_from is not None:
            self._resume(self._resume_from)
        super().post_init()

    def _resume(self, checkpoint: sf.Checkpoint) -> None:
        # nanotron 0.4 has neither of these settings.
        with_optimizer = getattr(self.config.checkpoints, "load_optimizer", True)
        with_scheduler = getattr(self.config.checkpoints, "load_lr_scheduler", True)

        # An optimizer that is not to be loaded still belongs in the state: its masters follow the weights.
        state = {"model": self.model, "optimizer": self.optimizer}
        exclude = [] if with_optimizer else ["optimizer"]
        if with_scheduler:
            state.update(scheduler=self.lr_scheduler, progress=sf.TrainingMetadata())
            if "rng" in top_level_keys(checkpoint):  # nanotron's own is in pickles, which it never reads
                state.update(self._random_state())
        else:
            exclude.append("optimizer/param_groups")  # a new schedule brings its own learning rate
        self._load(state, checkpoint, exclude=exclude or None, on_mesh_change="keep")

        if with_scheduler:
            for group, rate in zip(self.optimizer.param_groups, self.lr_scheduler.get_last_lr(), strict=True):
                group["lr"] = rate
            self._set_progress(state["progress"])
        self._saved_step = self.iteration_step
        logger.info("resumed from %s at step %d", checkpoint.path, self.iteration_step)

    def _load(self, state: dict[str, Any], checkpoint: sf.Checkpoint, **options: Any) -> None:
        """Load `state`, whose vocabulary may be padded for another tp than the checkpoint's."""
        rows = self.model_config.vocab_size
        embeddings = fnmatch.filter(checkpoint.tensors, f"model/{_EMBEDDING}")
        saved_rows = checkpoint.tensors[embeddings[0]].shape[0] if embeddings else rows
        if saved_rows < self._unpadded_vocabulary:
            raise sf.MismatchError(
                f"vocab_size is {self._unpadded_vocabulary}, but {checkpoint.path} has {saved_rows} rows of "
                "embeddings. To add tokens, first run `shardfmt reshard SRC DST --format nanotron "
                f"--vocab-size {self._unpadded_vocabulary}`, and resume from DST"
            )
        if saved_rows != rows:
            logger.warning("the vocabulary was saved with %d rows, and now has %d", saved_rows, rows)
            options["common_rows"] = [_EMBEDDING, _HEAD]
            # Nothing has initialised the model, and new rows keep what they hold.
            for parameter in state["model"].parameters():
                parameter.data.zero_()
        # nanotron converts dtypes too, as when the config has another, or no longer keeps fp32 masters.
        sf.load(state, checkpoint.path, cast=True, **options)

    def _set_progress(self, progress: sf.TrainingMetadata) -> None:
        step = progress.last_train_step
        if step >= self.config.tokens.train_steps:
            raise sf.UsageError(
                f"the checkpoint has already trained {step} steps; raise tokens.train_steps to go on"
            )
        self.iteration_step = step
        if not hasattr(self, "metadata"):  # nanotron 0.4
            self.start_iteration_step = step
            self.consumed_train_samples = progress.consumed_train_samples
            return

        # The fields are set one by one. The constructor demands that the tokens of all datasets add up,
        # which they do only for datasets that count theirs.
        metadata = self.metadata
        if progress.data_stages:
            metadata.data_stages = [self._data_stage(stage) for stage in progress.data_stages]
            metadata.last_stage_idx = progress.last_stage_idx or 0
        else:  # saved before nanotron had stages, so all of it was the first
            metadata.data_stages[0].consumed_train_samples = progress.consumed_train_samples
        metadata.last_train_step = step
        metadata.consumed_train_samples = progress.consumed_train_samples
        if hasattr(metadata, "consumed_tokens_total"):
            metadata.consumed_tokens_total = progress.consumed_tokens_total
            if progress.consumed_tokens_total is None:
                metadata.consumed_tokens_total = sum(
                    stage.consumed_train_samples * stage.sequence_length for stage in metadata.data_stages
                )

    def _data_stage(self, stage: sf.DataStageMetadata) -> Any:
        """The stage in nanotron's class, with the fields that its version has."""
        values = dataclasses.asdict(stage)
        values["sequence_length"] = stage.sequence_length or self.sequence_length
        return stock.DataStageMetadata(**_fields_of(stock.DataStageMetadata, values))

    # Saving.

    def train(self, *args: Any, **kwargs: Any) -> None:
        self._training = True
        try:
            super().train(*args, **kwargs)
        finally:
            self._training = False

    def save_checkpoint(self) -> Path | str:
        """Save the current step. Every rank calls it.

        Returns:
            The checkpoint's folder as a `Path`, or its URI.
        """
        step = self.iteration_step
        folder = _folders.join(self._run_folder, str(step))
        # nanotron's loop asks twice for the last step, and for the initial state of a resumed run.
        if not (self._training and step == self._saved_step):
            self._announce_save()
            self.pre_save_checkpoint()
            self._save(step, folder)
            self._saved_step = self._unannounced_step = step
            if not (self._saver.asynchronous and self._training):
                self._announce_save()
        return folder if _folders.is_uri(folder) else Path(folder)

    def _save(self, step: int, folder: str) -> None:
        progress = self._progress()
        self.config.general.step = step
        self.config.general.consumed_train_samples = progress.consumed_train_samples
        state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        state.update(self._random_state())
        if dist.get_rank() != 0:
            self._saver.save(state, folder)
            return

        # Only ranks that read data count its tokens, so the progress is rank 0's, as in nanotron.
        configs = self._config_files()
        self._saver.save({**state, "progress": progress}, folder, replaces=_STOCK_FILES, attachments=configs)
        # Without a loose model_config.json, stock nanotron would see no checkpoint here and start afresh.
        for name, content in configs.items():
            self._saver.after_commit(partial(_folders.write_file, _folders.join(folder, name), content))
        latest = _folders.join(self._run_folder, _LATEST)
        self._saver.after_commit(partial(_folders.write_file, latest, str(step).encode()))

    def _random_state(self) -> dict[str, sf.PerRank]:
        return {"rng": sf.RandomState(), "named_rng": sf.PerRank(_NamedGenerators(self.random_states))}

    def _progress(self) -> sf.TrainingMetadata:
        if not hasattr(self, "metadata"):  # nanotron 0.4
            return sf.TrainingMetadata(self.consumed_train_samples, self.iteration_step)

        metadata = self.metadata
        stages = [
            sf.DataStageMetadata(**_fields_of(sf.DataStageMetadata, vars(stage)))
            for stage in metadata.data_stages
        ]
        total = getattr(metadata, "consumed_tokens_total", None)
        counts = [count for stage in stages for count in stage.consumed_tokens_per_dataset_folder.values()]
        if counts and sum(counts) != total:
            total = None  # some stage's dataset counts no tokens; a resume works the total out again
        return sf.TrainingMetadata(
            metadata.consumed_train_samples, self.iteration_step, metadata.last_stage_idx, stages, total
        )

    def _config_files(self) -> dict[str, bytes]:
        # nanotron has padded the vocabulary in place. A run that is launched from config.yaml must pad it
        # anew for its own tp, and compares the number with its dataset's.
        padded = self.model_config.vocab_size
        self.model_config.vocab_size = self._unpadded_vocabulary
        try:
            config = yaml.dump(self.config.as_dict())
        finally:
            self.model_config.vocab_size = padded
        if hasattr(self.model_config, "to_json_string"):  # a config of transformers
            model_config = self.model_config.to_json_string()
        else:
            model_config = json.dumps(dataclasses.asdict(self.model_config))
        return {"config.yaml": config.encode(), "model_config.json": model_config.encode()}

    def post_train_step(self) -> None:
        super().post_train_step()
        if self._unannounced_step is not None and self._committed_on_all_ranks():
            self._announce_save()

    def post_training(self) -> None:
        self._announce_save()
        super().post_training()

    def _committed_on_all_ranks(self) -> bool:
        """Ranks learn of the commit at different times, but must run the hook at the same step."""
        future = self._saver.in_background
        device = "cpu" if dist.get_backend() == "gloo" else "cuda"
        done = torch.tensor(int(future is None or future.done()), device=device)
        dist.all_reduce(done, op=dist.ReduceOp.MIN)
        return bool(done.item())

    def _announce_save(self) -> None:
        """Wait for the last save, and run the hook that uploads or evaluates it."""
        step, self._unannounced_step = self._unannounced_step, None
        if step is None:
            return
        self._saver.wait()
        dist.barrier()  # rank 0 has written latest.txt, which the upload on any node may take along
        # The hook takes no argument, and looks here for the step that was saved.
        current, self.iteration_step = self.iteration_step, step
        try:
            self.post_save_checkpoint()
        finally:
            self.iteration_step = current


class _NamedGenerators:
    """The random states that nanotron switches to, as for dropout that is alike on all tp ranks."""

    def __init__(self, states: Any) -> None:
        self._states = states

    def state_dict(self) -> dict[str, Any]:
        return {name: dict(vars(state)) for name, state in self._states.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # Which of them exist depends on tp_mode, which may have changed.
        for name in saved.keys() & self._states.keys():
            self._states[name] = dataclasses.replace(self._states[name], **saved[name])


def _location(path: Any) -> str:
    """A path of the config as text. nanotron parses a URI into a `Path`, which drops one of its slashes."""
    return re.sub(r"^([a-z][a-z0-9]+):/(?!/)", r"\1://", str(path))


def _fields_of(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The values that the dataclass `kind` has a field for, with copies of the dicts among them."""
    chosen = {field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values}
    return {name: dict(value) if isinstance(value, dict) else value for name, value in chosen.items()}


def _find_checkpoint(location: str) -> sf.Checkpoint | None:
    """The checkpoint that `resume_checkpoint_path` names, or None if the run has not saved one yet."""
    try:
        return sf.open(location)
    except sf.NotFoundError:
        # A checkpoint should be here, so starting afresh would hide a loss.
        if _folders.entries(location, [_LATEST, _folders.DATA_FOLDER, *_STOCK_FILES]):
            raise
    # The first save may have been killed between its commit and latest.txt.
    steps = [name for name in _folders.entries(location) if name.isdecimal()]
    for step in sorted(steps, key=int, reverse=True):
        if _folders.is_committed(_folders.join(location, step)):
            return sf.open(_folders.join(location, step))
    logger.warning("%s holds no checkpoint, so the run starts afresh", location)
    return None


def _launch() -> None:
    """Run a training script, in which nanotron's `DistributedTrainer` is then ours."""
    parser = argparse.ArgumentParser(
        prog="torchrun -m shardfmt.integrations.nanotron",
        description="Run a nanotron training script with shardfmt checkpoints.",
    )
    parser.add_argument("--asynchronous", action="store_true", help="write checkpoints in the background")
    parser.add_argument("script", type=Path, help="the script, such as nanotron's run_train.py")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own arguments")
    options = parser.parse_args()
    script = options.script.expanduser()
    if not script.is_file():
        parser.error(f"there is no script {script}")

    class LaunchedTrainer(DistributedTrainer):
        """Takes its default for `asynchronous` from the command line."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{"asynchronous": options.asynchronous, **kwargs})

    # If the script imported this module anew, its class would derive from the one below, and load nothing.
    sys.modules.setdefault("shardfmt.integrations.nanotron", sys.modules[__name__])
    stock.DistributedTrainer = LaunchedTrainer
    sys.argv = [str(script), *options.arguments]
    sys.path.insert(0, str(script.resolve().parent))  # as `python script.py` does
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    _launch()
