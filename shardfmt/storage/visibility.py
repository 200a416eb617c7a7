"""Waiting until a network file system shows one client what another has written."""

import math
import time
from collections.abc import Callable, Mapping

from shardfmt.storage.activity import report_activity
from shardfmt.storage.base import Store, join

VISIBILITY_SECONDS = 70.0  # NFS and gcsfuse may answer from their caches for a minute

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0


def wait_until_visible(is_visible: Callable[[], bool], timeout: float = math.inf) -> bool:
    """Ask `is_visible` until it says yes. Returns False if it still says no when caches must have expired.

    The wait also ends after half of `timeout`, which is that of the operation.
    """
    deadline = time.monotonic() + min(VISIBILITY_SECONDS, timeout / 2)
    pause = _FIRST_PAUSE
    while not is_visible():
        left = deadline - time.monotonic()
        if left <= 0:
            return False
        report_activity()
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)
    return True


def wait_for_files(
    store: Store, folder: str, sizes: Mapping[str, int], timeout: float = math.inf
) -> list[str]:
    """Wait until each file below `folder` shows at its size. Returns the paths of those that never do."""
    unseen = list(sizes)

    def all_seen() -> bool:
        listed = store.walk(folder)
        # One listing answers for most files, but it may come from a cache that a direct look bypasses.
        unlisted = [path for path in unseen if listed.get(path) != sizes[path]]
        unseen[:] = [path for path in unlisted if store.size(join(folder, path)) != sizes[path]]
        return not unseen

    if unseen:
        wait_until_visible(all_seen, timeout)
    return unseen
