"""Saves for a trainer, and holds back what must not happen before the commit."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import shardfmt as sf
from shardfmt.integrations import _folders
from shardfmt.integrations._folders import AnyPath

logger = logging.getLogger(__name__)


class Saver:
    """Runs one save at a time, in the foreground or the background.

    Trainers delete old checkpoints, and point to the new one, as soon as their save call returns. A save in
    the background has not committed by then, so such steps are handed to `after_commit`.
    """

    def __init__(self, asynchronous: bool) -> None:
        self.asynchronous = asynchronous
        self.in_background: Future[object] | None = None
        """The last of the steps that run in the background, until `wait` has collected it."""

    def save(
        self,
        state: Mapping[str, Any],
        path: AnyPath,
        *,
        replaces: Iterable[str] | None = None,
        blocking: bool = False,
        **options: Any,
    ) -> None:
        """Wait for the save before, and save `state` over whatever is at `path`, as trainers do.

        Args:
            replaces: Given by the one rank that looks after the folder: the patterns of the files of the
                trainer's own format. Those that are there now would contradict the new checkpoint, so they
                are deleted after its commit, along with the data of saves that were killed.
            blocking: Finish this save before returning, in either mode.
            options: Those of `shardfmt.save`.
        """
        self.wait()
        outdated = []
        if replaces is not None:
            if not _folders.is_committed(path):
                # Frees the space at once. Beside a manifest, one of these folders is still in use.
                _remove_entries(path, _folders.entries(path, [_folders.DATA_FOLDER]))
            outdated = _folders.entries(path, [*replaces, _folders.DATA_FOLDER])

        # Where a metric or a statistic differs between ranks, every trainer saves one rank's and goes on.
        options.update(overwrite=True, check_replicas="warn")
        if self.asynchronous and not blocking:
            self._start(sf.async_save(state, path, **options).result)
        else:
            sf.save(state, path, **options)
        if outdated:
            self.after_commit(partial(_remove_entries, path, outdated))

    def after_commit(self, action: Callable[[], object]) -> None:
        """Run `action` once the last save and the actions before it have succeeded, and else never.

        It may run on another thread, so it must not use a collective or the trainer's changing state.
        """
        earlier = self.in_background
        if earlier is None:
            action()
            return

        def in_turn() -> None:
            earlier.result()
            try:
                action()
            except Exception:
                logger.exception("a checkpoint was committed, but a step that follows its commit failed")
                raise

        self._start(in_turn)

    def wait(self) -> None:
        """Wait for all that runs in the background, and raise its error, once."""
        future, self.in_background = self.in_background, None
        if future is not None:
            future.result()

    def _start(self, work: Callable[[], object]) -> None:
        future: Future[object] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        # Not a daemon, so that a normal exit waits for it.
        threading.Thread(target=run, name="shardfmt-after-commit", daemon=False).start()
        self.in_background = future


def _remove_entries(folder: AnyPath, names: list[str]) -> None:
    for name in names:
        _folders.remove(_folders.join(folder, name))
