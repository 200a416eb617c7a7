"""Compares an implementation's answers with the expected ones."""

import json

from tools.conformance.corpus import Json
from tools.conformance.session import Failure, Session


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


def compare(found: Json, expected: Json, where: str) -> None:
    """Raise a `Failure` that names the first difference. Unlike `==`, it tells 1 from 1.0 and from true."""
    if isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        for key in expected:
            compare(found[key], expected[key], f"{where}[{key!a}]")
    elif isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        for index, item in enumerate(expected):
            compare(found[index], item, f"{where}[{index}]")
    elif type(found) is not type(expected) or found != expected:
        raise Failure(f"{where} is {json.dumps(found):.300}, and should be {json.dumps(expected):.300}")


def expect(session: Session, request: Json, expected: Json) -> None:
    """Make a request, and raise a `Failure` unless the answer, less its message, is the expected one."""
    answer = session.ask(request)
    if "error" in answer and answer["error"] != expected.get("error"):
        raise Failure(f"{request['op']} gave the error {answer['error']!a}: {answer.get('message')!a:.400}")
    answer.pop("message", None)
    compare(_in_order(answer), _in_order(expected), f"the answer to {request['op']}")
