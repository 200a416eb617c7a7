"""Pins what a program may rely on. A later release may add to public_interface.txt, never take away."""

import ast
import dataclasses
import inspect
import re
from argparse import SUPPRESS
from pathlib import Path

import shardfmt as sf
from shardfmt.cli.app import EXIT_CODES
from shardfmt.cli.arguments import build_parser

PINNED = Path(__file__).with_name("public_interface.txt")
REFERENCE = Path(__file__).parent.parent / "docs/reference.md"
ATTRIBUTES = {  # those that only an instance has
    "Layout": (sf.Mesh().layout(()), "flat_range local_shape shape unsharded_shape"),
    "Mesh": (sf.Mesh(), "size"),
    "PerRank": (sf.PerRank(0), "over saved value"),
    "CheckpointManager": (sf.CheckpointManager("memory://interface"), "load_report"),
}


def signature(function):
    full = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty) for name, each in full.parameters.items() if name != "self"
    ]
    return str(full.replace(parameters=parameters, return_annotation=full.empty))


def members(name, kind):
    made_by_us = dataclasses.is_dataclass(kind) and name.endswith(("Report", "Entry", "Progress", "Piece"))
    if not made_by_us and name not in ("Checkpoint", "Hold", "PendingSave", "StoredTensor"):
        yield name + signature(kind)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    instance, attributes = ATTRIBUTES.get(name, (None, ""))
    for member in sorted({*dir(kind), *fields, *attributes.split()}):
        value = getattr(instance, member) if member in attributes.split() else getattr(kind, member, None)
        if not member.startswith("_"):
            yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def integrations():
    """Each module's `__all__`, from its text, since its trainer may not be installed."""
    folder = Path(sf.__file__).with_name("integrations")
    for file in sorted([*folder.glob("[a-z]*.py"), *folder.glob("[a-z]*/__init__.py")]):
        module = file.relative_to(folder).parts[0].removesuffix(".py")
        names = re.search(r"^__all__ = (\[.*?\])", file.read_text(), re.MULTILINE | re.DOTALL)[1]
        yield from (f"integrations.{module}.{name}" for name in ast.literal_eval(names))


def interface():
    for name in sf.__all__:
        thing = getattr(sf, name)
        if not inspect.isclass(thing):
            yield name + signature(thing)
        elif issubclass(thing, Exception):
            yield f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
        else:
            yield from members(name, thing)
    yield from integrations()
    for name, command in build_parser()._actions[-1].choices.items():
        for action in command._actions[1:]:
            default = f" = {action.default}" if action.default and action.default != SUPPRESS else ""
            yield f"shardfmt {name} {' '.join(action.option_strings) or action.dest}{default}"
    yield from (f"exit {code}: {kind.__name__}" for kind, code in EXIT_CODES.items())


def test_names_signatures_and_flags_are_pinned():
    assert list(interface()) == PINNED.read_text().splitlines()


def test_the_reference_mentions_every_name_and_flag():
    words = set(re.findall(r"[\w-]+", REFERENCE.read_text()))
    pinned = PINNED.read_text()
    flags = set(re.findall(r" (--(?!no-)[\w-]+)", pinned))
    assert {*sf.__all__, *flags, *re.findall(r"^[\w.]+\.(\w+)", pinned, re.MULTILINE)} - words == set()


def test_type_checkers_see_the_same_names():
    imports = [
        node for node in ast.walk(ast.parse(inspect.getsource(sf))) if isinstance(node, ast.ImportFrom)
    ]
    typed = {alias.name: node.module for node in imports for alias in node.names if alias.name in sf.__all__}
    assert typed == {name: f"shardfmt.{sf._MODULES[name]}" for name in sf.__all__}
