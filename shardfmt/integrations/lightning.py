"""Checkpoints for Lightning's Trainer and for Fabric: a plugin, and a strategy each for sharded models."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

import shardfmt as sf
from shardfmt.integrations import _folders, _hyperparameters
from shardfmt.integrations._advice import leniency_is
from shardfmt.integrations._contents import Receiver, needs_every_rank, top_level_keys
from shardfmt.integrations._folders import AnyPath
from shardfmt.integrations._requirements import importing, require_hooks
from shardfmt.integrations._saver import Saver

with importing("lightning"):
    from lightning.fabric.plugins import TorchCheckpointIO
    from lightning.fabric.strategies import ModelParallelStrategy as StockFabricStrategy
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loops import _FitLoop
    from lightning.pytorch.strategies import ModelParallelStrategy as StockStrategy

__all__ = ["CheckpointIO", "FabricModelParallelStrategy", "ModelParallelStrategy", "load_from_checkpoint"]

_TESTED = "lightning 2.6"
require_hooks(TorchCheckpointIO, ["load_checkpoint", "remove_checkpoint", "save_checkpoint"], tested=_TESTED)
require_hooks(ModelCheckpoint, ["file_exists"], tested=_TESTED)
require_hooks(_FitLoop, ["on_run_end"], tested=_TESTED)
require_hooks(StockFabricStrategy, ["load_checkpoint", "save_checkpoint"], tested=_TESTED)
require_hooks(
    StockStrategy,
    [
        "lightning_module_state_dict",
        "load_checkpoint",
        "optimizer_state",
        "remove_checkpoint",
        "save_checkpoint",
    ],
    tested=_TESTED,
)

Module = TypeVar("Module")

_STOCK_FILES = [".metadata", "*.distcp", "meta.pt"]
_WEIGHTS = "state_dict"
_OPTIMIZERS = "optimizer_states"
_LARGE_KEYS = "modules_and_optimizers"


class CheckpointIO(TorchCheckpointIO):
    """A plugin of Trainer and Fabric, for one device and DDP. Each `.ckpt` is then a shardfmt folder.

    Files that `torch.save` wrote still load.

    Args:
        asynchronous: Write checkpoints in the background. An old one is deleted only once the new one has
            committed. `fit` waits for the last; with Fabric, call this plugin's `teardown`.

    Example:
        ```python
        trainer = lightning.Trainer(plugins=CheckpointIO(asynchronous=True))
        trainer.fit(model, ckpt_path="last")
        ```
    """

    def __init__(self, *, asynchronous: bool = False) -> None:
        super().__init__()
        self._saver = _LightningSaver(asynchronous)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: AnyPath, storage_options: Any = None) -> None:
        """Save a checkpoint's dict. Lightning calls this on rank 0 alone."""
        _refuse_storage_options(storage_options)
        self._saver.wait()
        state = _hyperparameters.to_plain(checkpoint)
        _save(self._saver, state, _choose_target(path), keeps_folder=True, group="self")

    def load_checkpoint(self, path: AnyPath, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The dict that was saved, with whole tensors on the kind of device that they were saved from.

        The other arguments are for `torch.load`, and so apply only to a file of stock Lightning.
        """
        self._saver.wait()
        if _is_stock_checkpoint(path):
            return dict(super().load_checkpoint(path, *args, **kwargs))
        return _read_whole(path)

    def remove_checkpoint(self, path: AnyPath) -> None:
        """Delete a checkpoint, once the one that follows it has committed."""
        self._saver.after_commit(partial(_folders.remove, path))

    def teardown(self) -> None:
        """Wait for a save in the background, and raise its error."""
        self._saver.wait()


class ModelParallelStrategy(StockStrategy):
    """The Trainer's strategy for FSDP2 and tensor parallelism, with shardfmt checkpoints.

    Each rank writes its own shards, and a run resumes on any mesh. It also resumes from checkpoints of the
    stock strategy and of `CheckpointIO`.

    Args:
        asynchronous: Write checkpoints in the background. An old one is deleted only once the new one has
            committed, and `fit` waits for the last.
        args, kwargs: Those of Lightning's `ModelParallelStrategy`.

    Raises:
        UsageError: With `save_distributed_checkpoint=False`.

    Example:
        ```python
        strategy = ModelParallelStrategy(data_parallel_size=4, tensor_parallel_size=2)
        trainer = lightning.Trainer(strategy=strategy)
        ```
    """

    def __init__(self, *args: Any, asynchronous: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _refuse_single_file(self)
        self._saver = _LightningSaver(asynchronous)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """The live shards. The stock method would copy them all to the CPU."""
        return _ModuleStateDict(self.model.state_dict(keep_vars=True))

    def optimizer_state(self, optimizer: Any) -> Any:
        """The optimizer itself, since its state dict has lost the names and layouts of the parameters."""
        return getattr(optimizer, "_optimizer", optimizer)  # without Lightning's wrapper

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: AnyPath, storage_options: Any = None
    ) -> None:
        """Save a checkpoint's dict. Every rank calls it."""
        _refuse_storage_options(storage_options)
        self._saver.wait()
        # Rank 0 chooses, since a name may hold a metric that differs between ranks.
        target = self.broadcast(_choose_target(filepath) if self.is_global_zero else None)

        state = {key: checkpoint[key] for key in (_WEIGHTS, _OPTIMIZERS) if key in checkpoint}
        # The module itself knows its buffers and wrappers, so use it unless a hook has edited its entries.
        if isinstance(state.get(_WEIGHTS), _ModuleStateDict) and state[_WEIGHTS].is_unchanged():
            state[_WEIGHTS] = self.model
        if self.is_global_zero:  # loops, callbacks and the like are rank 0's, as in Lightning
            state = {**_hyperparameters.to_plain(checkpoint), **state}
        _save(self._saver, state, target, keeps_folder=self.is_global_zero)

    def load_checkpoint(self, checkpoint_path: AnyPath, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Fill the model and the optimizers, and return the rest. Every rank calls it."""
        self._saver.wait()
        path = self.broadcast(checkpoint_path)
        if _is_stock_checkpoint(path):
            return dict(super().load_checkpoint(path, *args, **kwargs))

        saved = top_level_keys(sf.open(path))
        state: dict[str, Any] = {_WEIGHTS: self.model}
        # Lightning refuses by itself to resume a fit from weights alone.
        if _OPTIMIZERS in saved and self.lightning_module.trainer.state.fn == "fit":
            state[_OPTIMIZERS] = list(self.optimizers)
        rest = [key for key in saved if key not in (_WEIGHTS, _OPTIMIZERS)]
        return _load(state, path, rest, strict=self.lightning_module.strict_loading)

    def remove_checkpoint(self, filepath: AnyPath) -> None:
        """Delete a checkpoint, once the one that follows it has committed."""
        if self.is_global_zero:
            self._saver.after_commit(partial(_folders.remove, filepath))

    def teardown(self) -> None:
        try:
            self._saver.wait()
        finally:
            super().teardown()


class FabricModelParallelStrategy(StockFabricStrategy):
    """Fabric's strategy for FSDP2 and tensor parallelism, whose `save` and `load` use shardfmt.

    Each rank writes its own shards, and a run resumes on any mesh. Checkpoints of the stock strategy still
    load. Modules and optimizers are saved by all ranks, and anything else by rank 0, as in Fabric.

    Args:
        asynchronous: Write checkpoints in the background. The next `save` or `load` waits for the commit
            and raises its error, and so does this strategy's `teardown`.
        args, kwargs: Those of Fabric's `ModelParallelStrategy`.

    Raises:
        UsageError: With `save_distributed_checkpoint=False`.

    Example:
        ```python
        fabric = lightning.Fabric(strategy=FabricModelParallelStrategy(parallelize))
        fabric.save("run/step-100", {"model": model, "optimizer": optimizer, "step": 100})
        ```
    """

    def __init__(self, *args: Any, asynchronous: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _refuse_single_file(self)
        self._saver = Saver(asynchronous)

    def save_checkpoint(
        self,
        path: AnyPath,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        """Save a state. Every rank calls it, through `fabric.save`."""
        _refuse_storage_options(storage_options)
        if filter is not None:
            raise sf.UsageError(
                "a sharded checkpoint takes no filter, as in Fabric itself. To leave out frozen weights, "
                "call shardfmt.save with skip_frozen=True"
            )
        self._saver.wait()
        target = self.broadcast(_choose_target(path) if self.is_global_zero else None)
        if not self.is_global_zero:
            state = {key: item for key, item in state.items() if needs_every_rank(item)}
        large = [
            key for key, item in state.items() if isinstance(item, torch.nn.Module | torch.optim.Optimizer)
        ]
        _save(self._saver, state, target, keeps_folder=self.is_global_zero, metadata={_LARGE_KEYS: large})

    def load_checkpoint(
        self, path: AnyPath, state: Any = None, strict: bool = True, **kwargs: Any
    ) -> dict[str, Any]:
        """Fill `state`, and return the values that it has no key for. Every rank calls it."""
        self._saver.wait()
        path = self.broadcast(path)
        if not isinstance(state, dict) or _is_stock_checkpoint(path):
            return dict(super().load_checkpoint(path, state, strict, **kwargs))

        checkpoint = sf.open(path)
        # A model or an optimizer that was not asked for would be read whole, on every rank.
        large = (checkpoint.metadata.custom_metas or {}).get(_LARGE_KEYS)
        if large is None:  # the plugin is given dicts, and cannot tell which were those
            large = {name.partition("/")[0] for name, tensor in checkpoint.tensors.items() if tensor.shape}
        rest = [key for key in top_level_keys(checkpoint) if key not in state and key not in large]
        return _load(state, path, rest, strict=strict)

    def teardown(self) -> None:
        """Wait for a save in the background, and raise its error."""
        # Fabric never calls this, and the stock method fails on a strategy that has no plugin.
        self._saver.wait()


def load_from_checkpoint(cls: type[Module], path: AnyPath, **kwargs: Any) -> Module:
    """Do what `cls.load_from_checkpoint(path)` does, which cannot read a folder and bypasses plugins.

    It runs in one process, however many ranks saved the checkpoint, and reads no optimizer state.

    Args:
        cls: A subclass of `LightningModule` or `LightningDataModule`.
        path: A checkpoint's folder or URI, or a file of stock Lightning.
        kwargs: Those of `load_from_checkpoint`: `map_location`, `strict`, and hyperparameters to override.

    Returns:
        A new instance, built from the saved hyperparameters and filled with the saved weights.

    Raises:
        NotFoundError: There is no checkpoint at `path`.
        UsageError: A hyperparameter could not be saved, and is not among `kwargs`.

    Example:
        ```python
        model = load_from_checkpoint(MyModule, "checkpoints/last.ckpt", map_location="cpu")
        ```
    """
    module_class: Any = cls
    source: AnyPath | io.BytesIO = path
    if not _is_stock_checkpoint(path):
        checkpoint = _read_whole(path, leave_out=[_OPTIMIZERS])
        left_out = _hyperparameters.left_out(checkpoint, module_class.CHECKPOINT_HYPER_PARAMS_KEY)
        if missing := [name for name in left_out if name not in kwargs]:
            raise sf.UsageError(
                f"{path} lacks the hyperparameters {', '.join(missing)}, which were not plain data; "
                "pass them to load_from_checkpoint by name"
            )
        # Going through the stock method keeps all that it does with hyperparameters, hooks and devices.
        source = io.BytesIO()
        torch.save(checkpoint, source)
        source.seek(0)
        kwargs["weights_only"] = False  # this pickle is our own, made just now from plain data
    instance: Module = module_class.load_from_checkpoint(source, **kwargs)
    return instance


class _LightningSaver(Saver):
    """A `Saver` for which Lightning waits, if it works in the background."""

    def __init__(self, asynchronous: bool) -> None:
        super().__init__(asynchronous)
        if asynchronous:
            _make_lightning_wait()

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        # A spawned rank gets the plugin by pickle, and must wrap its own Lightning.
        return type(self), (self.asynchronous,)


@cache
def _make_lightning_wait() -> None:
    """Wrap the methods that count on a checkpoint being there once its save has returned.

    A plugin is shown neither the Trainer nor the other ranks, so it cannot do this by itself.
    """
    stock_exists, stock_end = ModelCheckpoint.file_exists, _FitLoop.on_run_end
    stock_save = Trainer.save_checkpoint

    @wraps(stock_exists)
    def file_exists(self: Any, filepath: AnyPath, trainer: Any) -> Any:
        # Otherwise two checkpoints get one name, and the one is later deleted for the other.
        _wait_on_all_ranks(trainer)
        return stock_exists(self, filepath, trainer)

    @wraps(stock_end)
    def on_run_end(self: Any) -> None:
        _wait_on_all_ranks(self.trainer)  # any `on_train_end`, on any rank, may load the best checkpoint
        stock_end(self)
        _wait_on_all_ranks(self.trainer)  # and may have saved another

    @wraps(stock_save)
    def save_checkpoint(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_save(self, *args, **kwargs)
        if self.state.status != "running":  # no end of training will wait for this one
            _wait_on_all_ranks(self)

    ModelCheckpoint.file_exists = file_exists
    _FitLoop.on_run_end = on_run_end
    Trainer.save_checkpoint = save_checkpoint


def _wait_on_all_ranks(trainer: Any) -> None:
    """Wait for a save of ours in the background. Any other Trainer is left as it is."""
    # Not the property `checkpoint_io`, which makes a plugin if there is none, and may raise.
    for saving in (trainer.strategy, getattr(trainer.strategy, "_checkpoint_io", None)):
        if isinstance(saving, ModelParallelStrategy | CheckpointIO) and saving._saver.asynchronous:
            saving._saver.wait()
            trainer.strategy.barrier()  # rank 0 gives the folder its name


class _ModuleStateDict(dict[str, Any]):
    """A module's state dict, which can tell whether an `on_save_checkpoint` hook has edited it."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        super().__init__(entries)
        self._original = dict(entries)

    def is_unchanged(self) -> bool:
        same_keys = self.keys() == self._original.keys()
        return same_keys and all(self[key] is value for key, value in self._original.items())


def _refuse_storage_options(storage_options: Any) -> None:
    if storage_options is not None:
        raise sf.UsageError("shardfmt takes no storage_options; it configures a bucket from the environment")


def _refuse_single_file(strategy: Any) -> None:
    require_hooks(strategy, ["_save_distributed_checkpoint"], tested=_TESTED)
    if not strategy._save_distributed_checkpoint:
        raise sf.UsageError(
            "shardfmt always saves shards, so leave out save_distributed_checkpoint=False. For one file, "
            "run `shardfmt export CHECKPOINT model.pt`"
        )


def _is_stock_checkpoint(path: AnyPath) -> bool:
    if str(path).startswith(("http://", "https://")) or _folders.file_system(path).isfile(str(path)):
        return True
    return _folders.entries(path, [_folders.MANIFEST, "meta.pt"]) == ["meta.pt"]


class _SaveTarget(NamedTuple):
    """Where and how a checkpoint is written."""

    path: str
    draft: str | None
    """A folder to save to first, which takes the name `path` after the commit."""
    blocking: bool


def _choose_target(path: AnyPath) -> _SaveTarget:
    """Lightning trusts whatever has a checkpoint's name, so a new folder gets that name last."""
    # Lightning acts on some checkpoints as soon as the call returns. It reads back its hidden files, such as
    # the tuner's, on every rank, and under Slurm it has the job killed and requeued.
    blocking = Path(path).name.startswith((".", "hpc_ckpt_"))
    if _folders.is_uri(path):
        # In a bucket a rename is a copy. It is worth that only to keep a stock file until the commit.
        in_place = not _folders.file_system(path).isfile(str(path))
        return _SaveTarget(str(path), None if in_place else f"{path}.saving", blocking)

    folder = Path(path).expanduser()
    in_place = folder.is_dir() and not folder.is_symlink()
    # With `save_last="link"` it at once moves the only link to a whole checkpoint.
    has_link = any(sibling.is_symlink() for sibling in folder.parent.glob(f"last*{folder.suffix}"))
    # A requeued job takes any name with `hpc_ckpt_` in it for a checkpoint, whatever its ending.
    draft = folder.with_name(f"{folder.name}.saving".replace("hpc_ckpt_", "hpc_"))
    return _SaveTarget(str(folder), None if in_place else str(draft), blocking or has_link)


def _save(
    saver: Saver, state: Mapping[str, Any], target: _SaveTarget, keeps_folder: bool, **options: Any
) -> None:
    path, draft, blocking = target
    replaces = _STOCK_FILES if keeps_folder else None
    saver.save(state, draft or path, replaces=replaces, blocking=blocking, **options)
    if draft and keeps_folder:
        saver.after_commit(partial(_rename, draft, path))


def _rename(draft: str, path: str) -> None:
    _folders.remove(path)  # a file of stock Lightning, or a link
    _folders.file_system(path).mv(draft, path, recursive=True)


def _load(
    state: dict[str, Any], path: AnyPath, rest: Iterable[str], strict: bool = True, **options: Any
) -> dict[str, Any]:
    """Fill `state`, and return what was saved under the keys `rest`."""
    receivers = {key: Receiver() for key in rest}
    everything = {**state, **receivers}
    # `cast`, since `load_state_dict` converts dtypes too.
    with leniency_is("set the module's strict_loading to False, or pass strict=False to fabric.load"):
        sf.load(everything, path, cast=True, allow_missing=not strict, allow_unused=not strict, **options)
    state.update({key: everything[key] for key in state})  # plain values are replaced, not filled
    return _hyperparameters.from_plain({key: receiver.value for key, receiver in receivers.items()})


def _read_whole(path: AnyPath, leave_out: Iterable[str] = ()) -> dict[str, Any]:
    keys = [key for key in top_level_keys(sf.open(path)) if key not in leave_out]
    return _load({}, path, keys, group="self")
