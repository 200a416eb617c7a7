"""Tests an implementation against the corpus, through the protocol of spec/conformance.md."""

import argparse
import fnmatch
import json
import shlex
import sys
import tempfile
from collections import Counter
from pathlib import Path

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from tools.conformance import corpus
from tools.conformance.corpus import Json
from tools.conformance.session import Failure, Session

ROLES = ("reader", "resharder", "writer")
SHARDFMT = [sys.executable, "-m", "tools.conformance.adapter"]
SCHEMA = Draft202012Validator(json.loads((corpus.SPEC / "manifest.schema.json").read_bytes()))


def _in_order(tree: Json) -> Json:
    """`tree` with the members of each described set sorted."""
    if isinstance(tree, dict):
        return {key: _in_order(item) for key, item in tree.items()}
    if not isinstance(tree, list):
        return tree
    items = list(map(_in_order, tree))
    if len(items) == 2 and items[0] in ("set", "frozenset") and isinstance(items[1], list):
        items[1].sort(key=lambda item: json.dumps(item, sort_keys=True))
    return items


def _compare(found: Json, expected: Json, where: str) -> None:
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        for key in expected:
            _compare(found[key], expected[key], f"{where}[{key!a}]")
    elif isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        for index, item in enumerate(expected):
            _compare(found[index], item, f"{where}[{index}]")
    elif type(found) is not type(expected) or found != expected:
        raise Failure(f"{where} is {json.dumps(found):.300}, and should be {json.dumps(expected):.300}")


def _expect(session: Session, request: Json, expected: Json) -> None:
    answer = session.ask(request)
    if "error" in answer and answer["error"] != expected.get("error"):
        raise Failure(f"{request['op']} gave the error {answer['error']!a}: {answer.get('message')!a:.400}")
    answer.pop("message", None)
    _compare(_in_order(answer), _in_order(expected), f"the answer to {request['op']}")


def _read(case: Json, path: Path, session: Session) -> None:
    expected = {"ok": case["content"]} if "content" in case else {"error": case["outcome"]}
    _expect(session, {"op": "read", "path": str(path)}, expected)
    for shard in case.get("shards", ()):
        request = {key: item for key, item in shard.items() if key != "answer"}
        try:
            _expect(session, {"op": "shard", "path": str(path), **request}, shard["answer"])
        except Failure as failure:
            raise Failure(f"for {json.dumps(request):.300}, {failure}") from None


def _manifest(folder: Path) -> Json:
    try:
        return json.loads((folder / "manifest.json").read_bytes())
    except (OSError, ValueError) as error:
        raise Failure(f"its manifest cannot be read: {error}") from None


def _judge(folder: Path, content: Json, judge: Session) -> None:
    if error := best_match(SCHEMA.iter_errors(_manifest(folder))):
        raise Failure(f"its manifest does not meet the schema at {error.json_path!a}: {error.message!a:.300}")
    _expect(judge, {"op": "read", "path": str(folder)}, {"ok": content})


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
        _expect(session, request, {"ok": None})
        mesh = [[axis, sizes.get(axis, size)] for axis, size in content["mesh"]]
        _judge(output, content | {"mesh": mesh}, judge)
        _compare(_rules(output, {}), _rules(path, sizes), f"for {sizes}, the rules")


def _write(case: Json, path: Path, session: Session, judge: Session) -> None:
    output = path.with_name("written")
    _expect(session, {"op": "write", "destination": str(output), "content": case["content"]}, {"ok": None})
    _judge(output, case["content"], judge)


def _applies(role: str, case: Json) -> bool:
    return role == "reader" or bool(case.get("reshards" if role == "resharder" else "writable"))


def _attempt(role: str, case: Json, session: Session, judge: Session) -> str | None:
    """What went wrong, if anything did. Each attempt has a copy of the case to itself."""
    with tempfile.TemporaryDirectory() as scratch:
        files = corpus.files_of(case["name"]) if role != "writer" else {}
        path = corpus.write_files(files, Path(scratch, Path(case["name"]).name))
        try:
            if role == "reader":
                _read(case, path, session)
            else:
                (_reshard if role == "resharder" else _write)(case, path, session, judge)
        except Failure as failure:
            return str(failure)
    return None


def run(session: Session, judge: Session, roles: list[str] | None, pattern: str) -> bool:
    """Prints the failures and the counts. Returns whether every case passed."""
    offered = session.ask({"op": "roles"}).get("ok")
    if not (isinstance(offered, list) and offered and all(role in ROLES for role in offered)):
        raise Failure(f"the roles must be some of {', '.join(ROLES)}, not {offered!a:.300}")
    if missing := set(roles or ()) - set(offered):
        raise Failure(f"it does not offer the role {', '.join(sorted(missing))}")
    tried, passed = Counter(), Counter()
    for case in corpus.cases():
        for role in roles or offered:
            if fnmatch.fnmatchcase(case["name"], pattern) and _applies(role, case):
                fault = _attempt(role, case, session, judge)
                tried[role] += 1
                passed[role] += fault is None
                if fault:
                    print(f"FAIL {role} {case['name']}: {fault}", flush=True)
    if not tried:
        raise Failure(f"no case for these roles matches {pattern!r}")
    for role, count in tried.items():
        print(f"{role}: {passed[role]} of {count} cases passed")
    return passed == tried


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.conformance.run", description=__doc__)
    parser.add_argument("--role", action="append", choices=ROLES, help="test only this role")
    parser.add_argument("--case", default="*", metavar="GLOB", help="run only the cases that match")
    parser.add_argument("--judge", type=shlex.split, default=SHARDFMT, help="the reader of what it writes")
    parser.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for each answer")
    parser.add_argument("command", nargs="+", help="the implementation and its arguments, after --")
    options = parser.parse_args(arguments)
    with (
        Session(options.command, options.timeout) as session,
        Session(options.judge, options.timeout) as judge,
    ):
        try:
            return 0 if run(session, judge, options.role, options.case) else 1
        except Failure as failure:
            print(f"FAIL {failure}")
            return 1


if __name__ == "__main__":
    sys.exit(main())
