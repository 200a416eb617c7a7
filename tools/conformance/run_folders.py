"""Tests an implementation on one case of the corpus of run folders."""

import json
from pathlib import Path

from tools.conformance import corpus
from tools.conformance.answers import compare, expect
from tools.conformance.corpus import Files, Json
from tools.conformance.session import Failure, Session

_ALWAYS_FREE = ("latest", "shardfmt-run.json", "unfinished", "set-aside", "keeper")


def test(case: Json, session: Session, scratch: Path) -> None:
    """A case holds the run as `run`, beside whatever its links lead to."""
    root = corpus.write_files(corpus.files_of(case["name"], corpus.RUN_CORPUS), scratch) / "run"
    for name, target in case["links"].items():
        (root / name).symlink_to(target)
    for number, item in enumerate(case["requests"], 1):
        before = corpus.stored_files(scratch)
        request = {**item["request"], "path": str(root)}
        if "nodes" in case:
            request = {**item["request"], "paths": [str(root / node) for node in case["nodes"]]}
        try:
            if "answer" in item:
                expect(session, request, item["answer"])
            else:
                session.ask(request)
            _check_files(root, before, item, case.get("nodes", []))
            if "saved" in item:
                _check_saved(root / item["answer"]["ok"], item["saved"])
        except Failure as failure:
            raise Failure(f"at request {number}, {json.dumps(item['request'])}, {failure}") from None


def _check_files(root: Path, before: Files, item: Json, nodes: list[str]) -> None:
    gone, after = item.get("gone", []), corpus.stored_files(root.parent)
    free = [*gone, *item.get("free", []), *_ALWAYS_FREE]
    free += [f"{node}/{name}" for node in nodes for name in _ALWAYS_FREE]
    for path in after:
        if _is_within(path, gone):
            raise Failure(f"{path} should be gone")
    for path, data in before.items():
        may_change = _is_within(path, free) and not _is_within(path, item.get("kept", []))
        if after.get(path) != data and not may_change:
            raise Failure(f"{path} was {'changed' if path in after else 'deleted'}")


def _is_within(path: str, places: list[str]) -> bool:
    return any(f"{path}/".startswith(f"run/{place}/") for place in places)


def _check_saved(folder: Path, saved: Json) -> None:
    try:
        run = json.loads((folder / "manifest.json").read_bytes())["run"]
        record = json.loads((folder.parent / "shardfmt-run.json").read_bytes())
    except (OSError, ValueError, KeyError) as error:
        raise Failure(f"the run's record or the manifest's `run` cannot be read: {error!r}") from None
    expected = {"id": record.get("id"), "folder": folder.name, **saved}
    above = expected.pop("above")
    compare({key: run.get(key) for key in expected}, expected, "the manifest's `run`")
    if not (type(run.get("commit")) is int and run["commit"] > above):
        raise Failure(f"its commit is {run.get('commit')!a}, and should be above {above}")
