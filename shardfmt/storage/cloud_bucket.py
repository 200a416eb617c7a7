"""Requests to one bucket: each is retried through passing faults, and fails as one of our errors."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import obstore

from shardfmt.errors import CheckpointError, NotFoundError, StorageError
from shardfmt.storage.base import join
from shardfmt.storage.cloud_faults import explain, is_absent, is_passing, lacks_credentials
from shardfmt.storage.cloud_fork import claim_threads

if TYPE_CHECKING:
    from obstore import GetResult
    from obstore.store import ObjectStore

T = TypeVar("T")

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 10.0

_jitter = random.SystemRandom()  # the state of the `random` module belongs to the trainer


class Unsettled(Exception):
    """Raised by a request that should be made again."""


@dataclass(eq=False)
class Bucket:
    root: str
    """The URI of the bucket."""
    client: ObjectStore = field(repr=False)
    uploader: ObjectStore = field(repr=False)
    """The client for uploads in parts. Only obstore can send a part again, so this one must be patient."""
    patience: float
    """For how many seconds a request is retried."""
    recipe: tuple[Callable[..., Bucket], tuple[object, ...]] = field(repr=False)
    """How another process gets this bucket."""
    secrets: list[str] = field(default_factory=list, repr=False)
    _seen: bool = False

    def __reduce__(self) -> tuple[object, ...]:
        return self.recipe

    def url(self, key: str) -> str:
        return join(self.root, key)

    def attempt(self, action: str, key: str, request: Callable[[], T], *, repeatable: bool = True) -> T:
        """The result of `request`. obstore's own retries miss a listing or an answer that is cut short."""
        claim_threads(self.url(key))
        deadline, pause = time.monotonic() + self.patience, FIRST_PAUSE
        while True:
            try:
                return request()
            except (CheckpointError, MemoryError):
                raise
            except Exception as error:
                reason = explain(error, self.secrets)
                passing = isinstance(error, Unsettled) or is_passing(error)
                hopeless = lacks_credentials(error) and not self._seen
            # Out here, the error is no context of ours, so its text reaches no traceback.
            left = deadline - time.monotonic()
            if hopeless or not (passing and repeatable and left > 0):
                raise StorageError(f"cannot {action} {self.url(key)}: {reason}")
            time.sleep(min(_jitter.uniform(pause / 2, pause), left))
            pause = min(2 * pause, LONGEST_PAUSE)

    def fetch(self, key: str, request: Callable[[], T]) -> T:
        """Like `attempt`, for a request that reads an object, which may not exist."""

        def found() -> list[T]:
            try:
                return [request()]
            except FileNotFoundError as error:
                if not is_absent(error):
                    raise
                return []

        results = self.attempt("read", key, found) if key else []
        if key and not results and not self._seen:  # a 404 may be about the bucket; a listing fails then
            self.attempt("read", key, lambda: obstore.list_with_delimiter(self.client, key))
        self._seen = self._seen or bool(key)
        if not results:
            raise NotFoundError(f"{self.url(key)} does not exist")
        return results[0]

    def head(self, key: str) -> GetResult | None:
        """The size and attributes of an object, or None if there is none."""
        try:
            return self.fetch(key, lambda: obstore.get(self.client, key, options={"head": True}))
        except NotFoundError:
            return None
