"""Requests to one bucket: each is retried through passing faults, and fails as one of our errors."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import obstore

from shardfmt.errors import CheckpointError, NotFoundError, StorageError
from shardfmt.storage.activity import report_activity
from shardfmt.storage.base import join
from shardfmt.storage.cloud.faults import explain, is_absent, is_passing, lacks_credentials
from shardfmt.storage.cloud.fork import claim_threads

if TYPE_CHECKING:
    from obstore import GetResult
    from obstore.store import ObjectStore

T = TypeVar("T")

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 10.0

_jitter = random.SystemRandom()  # the state of the `random` module belongs to the trainer


class Unsettled(Exception):
    """Raised by a request that should be made again."""


def growing_pauses() -> Iterator[float]:
    """The seconds to wait before each further try."""
    pause = FIRST_PAUSE
    while True:
        yield _jitter.uniform(pause / 2, pause)
        pause = min(2 * pause, LONGEST_PAUSE)


@dataclass(eq=False)
class Bucket:
    """The clients of one bucket, which all stores in it share."""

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
    """Whether the bucket is known to exist, and the credentials to work."""

    def __reduce__(self) -> tuple[object, ...]:
        return self.recipe

    def url(self, key: str) -> str:
        return join(self.root, key)

    def attempt(self, action: str, key: str, request: Callable[[], T], *, repeatable: bool = True) -> T:
        """The result of `request`. obstore's own retries miss a listing or an answer that is cut short."""
        claim_threads(self.url(key))
        deadline, pauses = time.monotonic() + self.patience, growing_pauses()
        while True:
            report_activity()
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
            time.sleep(min(next(pauses), left))

    def fetch(self, key: str, request: Callable[[], T]) -> T:
        """Like `attempt`, for a request that reads an object. Raises `NotFoundError` if there is none."""
        absent = NotFoundError(f"{self.url(key)} does not exist")
        if not key:
            raise absent

        def read() -> T:
            try:
                return request()
            except FileNotFoundError as error:
                if not is_absent(error):
                    raise
            raise absent

        try:
            result = self.attempt("read", key, read)
        except NotFoundError:
            if not self._seen:  # a 404 may be about the bucket, and then a listing fails
                self.attempt("read", key, lambda: obstore.list_with_delimiter(self.client, key))
                self._seen = True
            raise
        self._seen = True
        return result

    def head(self, key: str) -> GetResult | None:
        """The size and attributes of an object, or None if there is none."""
        try:
            return self.fetch(key, lambda: obstore.get(self.client, key, options={"head": True}))
        except NotFoundError:
            return None
