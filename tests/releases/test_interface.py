"""Every call and command line that release 1.0 accepted is still accepted."""

import ast
import re

import pytest

from tests.releases.contents import FIXTURES
from tests.test_public_interface import interface

CALL = re.compile(r"([\w.]+)\((.*)\)")


def parameters(text):
    """The positional parameters, the keyword-only ones (both with their defaults), and if `**` is there."""
    text = re.sub(r"<[^<>]*>", "...", text)  # such as <factory>
    arguments = ast.parse(f"def function({text}): pass").body[0].args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults

    def described(names, values):
        return [(name.arg, value and ast.unparse(value)) for name, value in zip(names, values, strict=True)]

    keywords = described(arguments.kwonlyargs, arguments.kw_defaults)
    return described(arguments.args, defaults), keywords, arguments.kwarg is not None


def accepts_the_same_calls(old, new):
    old_positional, old_keywords, old_options = parameters(old)
    positional, keywords, options = parameters(new)
    before, now = {*old_positional, *old_keywords}, {*positional, *keywords}
    added = now - before
    return (
        positional[: len(old_positional)] == old_positional
        and before <= now
        and all(default is not None for _, default in added)
        and (options or not old_options or bool(added))  # `**options` may be spelled out
    )


def is_kept(line, today):
    call = CALL.fullmatch(line)
    if call:
        calls = [CALL.fullmatch(other) for other in today if other.startswith(f"{call[1]}(")]
        return any(accepts_the_same_calls(call[2], other[2]) for other in calls)
    if line.startswith("shardfmt ") and " = " not in line:  # a flag may gain other spellings
        return any(set(line.split()) <= set(other.split()) for other in today if " = " not in other)
    return line in today


def test_the_interface_of_1_0_is_a_subset_of_todays():
    today = list(interface())
    released = (FIXTURES / "public_interface.txt").read_text().splitlines()
    assert [line for line in released if not is_kept(line, today)] == []


@pytest.mark.parametrize(
    ("new", "kept"),
    [
        ("f(a, b=1, c=None, *, d=2, e=3, **options)", True),
        ("f(a, b=1, *, d=2, timeout=600.0)", True),
        ("f(a, b=1, *, d=2)", False),
        ("f(a, b=2, *, d=2, **options)", False),
        ("f(a, c=None, b=1, *, d=2, **options)", False),
        ("f(a, *, b=1, d=2, **options)", False),
        ("f(a, b=1, *, d=2, e, **options)", False),
        ("f(a, b=1, **options)", False),
        ("g(a, b=1, *, d=2, **options)", False),
    ],
)
def test_a_break_is_noticed(new, kept):
    assert is_kept("f(a, b=1, *, d=2, **options)", [new]) is kept
