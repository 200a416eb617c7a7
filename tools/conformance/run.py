"""Tests an implementation against the corpus, through the protocol of spec/conformance.md."""

import argparse
import fnmatch
import itertools
import json
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from tools.conformance import corpus, large, run_folders
from tools.conformance.answers import compare, expect
from tools.conformance.corpus import Json
from tools.conformance.session import Failure, Session

ROLES = (
    "reader",
    "resharder",
    "writer",
    "tensor-reader",
    "run-reader",
    "run-pruner",
    "run-writer",
    "run-nodes",
)
# For each version of the format, the corpora of checkpoints that an implementation of it must pass.
CORPORA = {"1.0": (corpus.CORPUS,), "1.1": (corpus.CORPUS, corpus.CORPUS_1_1)}
SHARDFMT = [sys.executable, "-m", "tools.conformance.adapter"]
SCHEMA = Draft202012Validator(json.loads((corpus.SPEC / "manifest.schema.json").read_bytes()))

# The rules that a tensor reader must check, and the cases that break one outside of any tensor.
_TENSOR_RULES = {
    *("JSON-1", "JSON-2", "JSON-3", "JSON-4", "MAN-1", "MAN-2", "MAN-3", "VER-2", "VER-3", "VER-4"),
    *("MAN-5", "MAN-7", "MAN-8", "TYPE-1", "LAY-2", "LAY-3", "LAY-8", "LAY-9"),
    *("FILE-1", "FILE-2", "FILE-3", "FILE-8", "FILE-9", "FILE-14"),
}
_NOT_IN_A_TENSOR = {
    "invalid/json-1-byte-order-mark",
    "invalid/json-1-empty-value",
    "invalid/man-5-hint",
    "invalid/man-5-attachment",
    "invalid/file-8-value",
    "invalid/file-8-attachment",
    "invalid/file-14-unlisted-entry",
    "invalid/file-14-attachment",
}

Trial = tuple[str, str, Callable[[Path], None]]  # a role, the name of a case, and its test in a given folder


def _read(case: Json, path: Path, session: Session) -> None:
    expected = {"ok": case["content"]} if "content" in case else {"error": case["outcome"]}
    expect(session, {"op": "read", "path": str(path)}, expected)
    for shard in case.get("shards", ()):
        request = {key: item for key, item in shard.items() if key != "answer"}
        try:
            expect(session, {"op": "shard", "path": str(path), **request}, shard["answer"])
        except Failure as failure:
            raise Failure(f"for {json.dumps(request):.300}, {failure}") from None


def _manifest(folder: Path) -> Json:
    try:
        return json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError) as error:
        raise Failure(f"its manifest cannot be read: {error}") from None


def _judge(folder: Path, content: Json, judge: Session) -> None:
    """What an implementation wrote must meet the schema, and the judge must read `content` from it."""
    if error := best_match(SCHEMA.iter_errors(_manifest(folder))):
        raise Failure(f"its manifest does not meet the schema at {error.json_path!a}: {error.message!a:.300}")
    expect(judge, {"op": "read", "path": str(folder)}, {"ok": content})


def _rules(folder: Path, sizes: dict[str, int]) -> dict[str, list[Json]]:
    """The rules of each tensor without their defaults, each with the size of its axis."""
    manifest, found = _manifest(folder), {}
    for tensor in manifest["tensors"]:
        hint = manifest["hints"][tensor["hint"]] if "hint" in tensor else {"mesh": [], "rules": []}
        axes = dict(hint["mesh"]) | sizes
        found[tensor["name"]] = [
            {key: item for key, item in rule.items() if item is not False} | {"size": axes[rule["axis"]]}
            for rule in hint["rules"]
        ]
    return found


def _reshard(case: Json, path: Path, session: Session, judge: Session) -> None:
    for number, sizes in enumerate(case["reshards"]):
        output, content = path.with_name(f"resharded-{number}"), case["content"]
        request = {"op": "reshard", "path": str(path), "destination": str(output), "sizes": sizes}
        expect(session, request, {"ok": None})
        mesh = [[axis, sizes.get(axis, size)] for axis, size in content["mesh"]]
        _judge(output, content | {"mesh": mesh}, judge)
        compare(_rules(output, {}), _rules(path, sizes), f"for {sizes}, the rules")


def _write(case: Json, path: Path, session: Session, judge: Session) -> None:
    output = path.with_name("written")
    expect(session, {"op": "write", "destination": str(output), "content": case["content"]}, {"ok": None})
    _judge(output, case["content"], judge)


def _read_tensors(case: Json, path: Path, session: Session) -> None:
    request = {"op": "tensors", "path": str(path)}
    if "content" not in case:
        expect(session, request, {"error": case["outcome"]})
        return
    if _manifest(path).get("required_features") and session.ask(request).get("error") == "too_new":
        return  # a tensor reader may refuse any feature
    expect(session, request, {"ok": {key: case["content"][key] for key in ("tensors", "aliases")}})


def _test_checkpoint(role: str, case: Json, home: Path, session: Session, judge: Session, path: Path) -> None:
    """Test one role on a case of the corpus `home`, in the new folder `path`."""
    if role == "writer":
        _write(case, path, session, judge)
        return
    corpus.write_files(corpus.files_of(case["name"], home), path)
    path /= case.get("checkpoint", "")
    if role == "reader":
        _read(case, path, session)
    elif role == "resharder":
        _reshard(case, path, session, judge)
    else:
        _read_tensors(case, path, session)


def applies(role: str, case: Json) -> bool:
    """Whether a case of the corpus of checkpoints is given to `role`."""
    if role == "tensor-reader":
        if "content" in case:
            return True
        uses_features = "checkpoint" in case  # so it may be refused as too new, whatever its fault
        return case["rule"] in _TENSOR_RULES and case["name"] not in _NOT_IN_A_TENSOR and not uses_features
    if role == "resharder":
        return bool(case.get("reshards"))
    if role == "writer":
        return bool(case.get("writable"))
    return role == "reader"


def _trials(
    roles: list[str], session: Session, judge: Session, with_large: bool, version: str
) -> Iterator[Trial]:
    for home in CORPORA[version]:
        for case, role in itertools.product(corpus.cases(home), roles):
            if applies(role, case):
                yield role, case["name"], partial(_test_checkpoint, role, case, home, session, judge)
    for case in corpus.cases(corpus.RUN_CORPUS):
        if case["role"] in roles and case["format"] <= version:
            yield case["role"], case["name"], partial(run_folders.test, case, session)
    for role in roles:
        if with_large and role in large.ROLES:
            yield role, large.NAME, partial(large.test, role, session)


def _attempt(name: str, test: Callable[[Path], None]) -> str | None:
    """What went wrong, if anything did. Each attempt has a folder to itself."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            test(Path(scratch, Path(name).name))
        except Failure as failure:
            return str(failure)
    return None


def run(
    session: Session,
    judge: Session,
    roles: list[str] | None,
    pattern: str,
    with_large: bool = False,
    version: str = "1.1",
) -> bool:
    """Prints the failures and the counts. Returns whether every case passed."""
    offered = session.ask({"op": "roles"}).get("ok")
    if not (isinstance(offered, list) and offered and all(role in ROLES for role in offered)):
        raise Failure(f"the roles must be some of {', '.join(ROLES)}, not {offered!a:.300}")
    if missing := set(roles or ()) - set(offered):
        raise Failure(f"it does not offer the role {', '.join(sorted(missing))}")
    tried, passed = Counter(), Counter()
    for role, name, test in _trials(roles or offered, session, judge, with_large, version):
        if fnmatch.fnmatchcase(name, pattern):
            tried[role] += 1
            if fault := _attempt(name, test):
                print(f"FAIL {role} {name}: {fault}", flush=True)
            else:
                passed[role] += 1
    if not tried:
        raise Failure(f"no case for these roles matches {pattern!r}")
    for role in filter(tried.__contains__, ROLES):
        print(f"{role}: {passed[role]} of {tried[role]} cases passed")
    return passed == tried


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.conformance.run", description=__doc__)
    parser.add_argument("--role", action="append", choices=ROLES, help="test only this role")
    parser.add_argument("--case", default="*", metavar="GLOB", help="run only the cases that match")
    parser.add_argument("--format", choices=CORPORA, default="1.1", help="the version that it implements")
    parser.add_argument("--large", action="store_true", help="also make and run a case of over 4 GiB")
    parser.add_argument("--judge", type=shlex.split, default=SHARDFMT, help="the reader of what it writes")
    parser.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for each answer")
    parser.add_argument("command", nargs="+", help="the implementation and its arguments, after --")
    options = parser.parse_args(arguments)
    with (
        Session(options.command, options.timeout) as session,
        Session(options.judge, options.timeout) as judge,
    ):
        try:
            passed = run(session, judge, options.role, options.case, options.large, options.format)
        except Failure as failure:
            print(f"FAIL {failure}")
            return 1
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
