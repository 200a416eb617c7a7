"""torchtitan's checkpoint manager, with shardfmt checkpoints."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist

import shardfmt as sf
from shardfmt.integrations import _folders
from shardfmt.integrations._requirements import importing, require_hooks
from shardfmt.integrations._saver import Saver

with importing("torchtitan"):
    from torchtitan.components.checkpointer import MODEL, TRAIN_STATE, AsyncMode
    from torchtitan.components.checkpointer import CheckpointManager as StockManager
    from torchtitan.tools.garbage_collector import GarbageCollector

__all__ = ["Checkpointer"]

require_hooks(
    StockManager,
    [
        "_flattened_model_states_sd",
        "_is_resumable_checkpoint",
        "_load_checkpoint",
        "_purge_stale_checkpoints",
        "_wait_for_saving",
        "dcp_save",
    ],
    tested="torchtitan 0.4.0",
)

# Stock torchtitan takes a step folder without this file for abandoned: it deletes the folder, and its loader
# starts afresh beside it. So each of ours has one. DCP unpickles it, and as a pickle these two lines ask for
# a module whose name is the message. The stock loader thus stops, and says why. The name may have no dot.
_GUARD_FILE = ".metadata"
_GUARD = (
    b"cThis is a shardfmt checkpoint: load it with shardfmt's Checkpointer for torchtitan, "
    b"or convert it with `shardfmt reshard SRC DST --format dcp`\n"
    b"guard\n"
)


class Checkpointer(StockManager):
    """torchtitan's `CheckpointManager`, whose `step-N` folders are shardfmt checkpoints.

    Its `Config` has the fields of the stock one. Steps that DCP saved still resume, and Hugging Face weights
    are still read and written by torchtitan itself.

    Example:
        ```python
        config.checkpointer = Checkpointer.Config(interval=500, async_mode="async")
        ```
    """

    @dataclass(kw_only=True, slots=True)
    class Config(StockManager.Config):
        """The stock settings. torchtitan builds the class that encloses a config."""

    def __init__(self, config: Config, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        if config.async_mode == AsyncMode.ASYNC_WITH_PINNED_MEM:
            # That mode differs only in DCP's staging. Ours always pins the buffers for device tensors.
            self.async_mode = AsyncMode.ASYNC
        self._saver = Saver(asynchronous=self.async_mode == AsyncMode.ASYNC)

    def dcp_save(
        self,
        state_dict: dict[str, Any],
        checkpoint_id: str,
        async_mode: AsyncMode,
        enable_garbage_collection: bool = False,
        to_hf: bool = False,
    ) -> Future[object] | None:
        """Save one step. The stock manager calls this, and waits for the future before its next save."""
        if to_hf:
            super().dcp_save(state_dict, checkpoint_id, async_mode, enable_garbage_collection, to_hf)
            return None

        blocking = async_mode == AsyncMode.DISABLED
        if dist.get_rank() == 0:
            write_guard = partial(_folders.write_file, _folders.join(checkpoint_id, _GUARD_FILE), _GUARD)
            # The guard must be there by the commit. If DCP has saved this step before, its own file serves
            # until then, and its checkpoint stays whole.
            replaces_dcp = _is_dcp_checkpoint(checkpoint_id)
            if not replaces_dcp:
                write_guard()
            self._saver.save(state_dict, checkpoint_id, replaces=["*.distcp"], blocking=blocking)
            if replaces_dcp:
                self._saver.after_commit(write_guard)
        else:
            # Each rank counts its own tokens in there. DCP keeps one rank's count, and so do we.
            state = {key: item for key, item in state_dict.items() if key != TRAIN_STATE}
            self._saver.save(state, checkpoint_id, blocking=blocking)

        if enable_garbage_collection:
            GarbageCollector.collect("GC collection invoked by checkpointer.")
        return self._saver.in_background

    def _wait_for_saving(self) -> None:
        self.save_future = None
        self._saver.wait()

    def _load_checkpoint(
        self, states: dict[str, Any], checkpoint_id: str, *, from_hf: bool, from_quantized: bool
    ) -> None:
        if from_hf or _is_dcp_checkpoint(checkpoint_id):
            super()._load_checkpoint(states, checkpoint_id, from_hf=from_hf, from_quantized=from_quantized)
            return
        flattened = self._flattened_model_states_sd(states)
        # The last step's weights may be in `export_dtype`, and DCP converts them without asking.
        sf.load(flattened, checkpoint_id, cast=True)
        if MODEL in states:
            # Its entries may be copies that a state dict hook made.
            states[MODEL].load_state_dict(flattened)

    def load(self, step: int = -1) -> bool:
        """Restore `step`, or the latest. A save in the background counts, and is waited for."""
        self.maybe_wait_for_saving()
        _folders.file_system(self.folder)  # drops the cached listings that the stock method would use
        return bool(super().load(step))

    def _purge_stale_checkpoints(self, **kwargs: Any) -> None:
        _folders.file_system(self.folder)  # as above
        super()._purge_stale_checkpoints(**kwargs)

    def _is_resumable_checkpoint(self, checkpoint_dir: str) -> bool:
        return _folders.is_committed(checkpoint_dir) or _is_dcp_checkpoint(checkpoint_dir)


def _is_dcp_checkpoint(folder: str) -> bool:
    """Whether `folder` has DCP's own metadata, and no checkpoint of ours."""
    if _folders.entries(folder, [_GUARD_FILE, _folders.MANIFEST]) != [_GUARD_FILE]:
        return False
    head = _folders.file_system(folder).cat_file(_folders.join(folder, _GUARD_FILE), 0, len(_GUARD))
    return bool(head != _GUARD)
