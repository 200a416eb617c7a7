"""Tags and holds, which keep a checkpoint from being pruned: a tag for good, and a hold for a while."""

from collections.abc import Iterable

from shardfmt.errors import NotFoundError
from shardfmt.manager.folder import RecordWrite, RunFolder
from shardfmt.manager.listing import find, scope_to_find
from shardfmt.manager.retention import Retention
from shardfmt.runs.history import History
from shardfmt.runs.holds import DEFAULT_HOLD_SECONDS, Hold
from shardfmt.runs.names import LATEST, TAGS, record_path
from shardfmt.runs.readers import MAX_ATTEMPTS, pruned_too_fast
from shardfmt.runs.records import Link, encode_tag


def take_hold(folder: RunFolder, retention: Retention, which: int | str, seconds: float) -> tuple[Hold, Link]:
    """Hold the checkpoint that `which` names. If the latest is pruned first, its successor is held."""
    for _ in range(MAX_ATTEMPTS):
        history = folder.history(scope_to_find(which))
        name = find(history, which, retention)
        try:
            return Hold(folder.store, history.link(name), history.step(name), seconds), history.link(name)
        except NotFoundError:
            if which != LATEST:
                raise
    raise pruned_too_fast(folder.store.url())


def add_tags(folder: RunFolder, retention: Retention, tags: list[str], which: int | str) -> None:
    """Tag a committed checkpoint. It is held first, so that no tag moves to one that is being pruned."""
    hold, save = take_hold(folder, retention, which, DEFAULT_HOLD_SECONDS)
    with hold:
        for tag in tags:
            folder.write(tag_write(tag, [save]))


def tag_write(tag: str, links: list[Link]) -> RecordWrite:
    """Make a tag lead to the first of `links` that is committed. With no link, the tag is deleted."""
    if not links:
        return RecordWrite(record_path(TAGS, tag), None)
    return RecordWrite.of(record_path(TAGS, tag), encode_tag(links))


def tag_before_commit(history: History, tags: Iterable[str], save: Link) -> list[RecordWrite]:
    """Give tags to a save that is about to begin. Each leads to its old checkpoint until the commit."""
    return [tag_write(tag, [save, *_present_link(history, tag)]) for tag in tags]


def tag_after_commit(history: History, tags: Iterable[str], save: Link) -> list[RecordWrite]:
    """Write again those tags of a committed save that another writer has overwritten."""
    return [tag_write(tag, [save]) for tag in tags if save not in (history.contents.tags.get(tag) or ())]


def take_tags_back(history: History, tags: Iterable[str], refused: Link) -> list[RecordWrite]:
    """Undo `tag_before_commit` for a save that was refused, which may have overwritten its rival's tags."""
    writes = []
    for tag in tags:
        links = history.contents.tags.get(tag) or []
        if refused not in links:
            continue
        rivals = [folder for folder in history.live if tag in history.steps[folder].tags]
        links = [link for link in links if link != refused]
        if rivals and all(history.by_step(rivals[-1]) > history.by_step(link.folder) for link in links):
            links = [history.link(rivals[-1]), *links]
        writes.append(tag_write(tag, [link for link in links if link != refused]))
    return writes


def _present_link(history: History, tag: str) -> list[Link]:
    """A tag's link, without those to saves that failed or that it has moved on from."""
    unfinished = history.unfinished()
    links = [link for link in history.contents.tags.get(tag) or () if link.save_id not in unfinished]
    leading = [link for link in links if link.folder == history.tagged(tag)]
    return (leading or links)[:1]  # one that leads nowhere now may do so again, when a volume is mounted
