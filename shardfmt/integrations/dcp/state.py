"""Treats a state as DCP does, where `shardfmt.save` and `shardfmt.load` would treat it otherwise."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any
from urllib.parse import unquote

import torch


class _ByStateDict:
    """Shows an optimizer as any other stateful object, so that its parameters go by position."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.state_dict = optimizer.state_dict
        self.load_state_dict = optimizer.load_state_dict


def with_optimizers_by_position(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` with its optimizers under the keys that DCP gives them, which need no model beside them."""
    plain = dict(state)
    for key, item in state.items():
        if isinstance(item, torch.optim.Optimizer):
            plain[key] = _ByStateDict(item)
    return plain


def leaves(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """All that is not a plain dict or list, with the keys that lead to it."""
    if type(node) is list:
        node = dict(enumerate(node))
    if not _is_plain_dict(node):
        yield path, node
        return
    for key, child in node.items():
        yield from leaves(child, (*path, str(key)))


def dotted_renamer(state: Mapping[str, Any]) -> Callable[[str], str]:
    """A `rename` for `shardfmt.load`. To DCP, `{"model": {"w": ...}}` and `{"model.w": ...}` are the same."""
    names = {".".join(path): "/".join(map(_escape, path)) for path, _ in leaves(state)}
    modules = [key for key, item in state.items() if isinstance(item, torch.nn.Module)]

    def rename(saved: str) -> str:
        keys = [unquote(key) for key in saved.split("/")]
        dotted = ".".join(keys)
        if keys[0] in state:
            return names.get(dotted, saved)
        for module in modules:
            if dotted.startswith(f"{module}."):
                return f"{_escape(module)}/{_escape(dotted.removeprefix(f'{module}.'))}"
        return names.get(dotted, saved)

    return rename


def _escape(key: str) -> str:
    """A key as a part of a name in a checkpoint."""
    return key.replace("%", "%25").replace("/", "%2F")


def _is_plain_dict(node: Any) -> bool:
    return isinstance(node, MutableMapping) and not hasattr(node, "load_state_dict")


def copy_containers(node: Any) -> Any:
    """The same leaves in new dicts and lists."""
    if type(node) is list:
        return [copy_containers(item) for item in node]
    if _is_plain_dict(node):
        return {key: copy_containers(item) for key, item in node.items()}
    return node


def update_in_place(target: Any, loaded: Any, prefix: str) -> list[str]:
    """Put loaded values into the caller's own dicts and lists, and return the keys that were not found.

    `shardfmt.load` replaces a container of plain values as a whole. DCP fills it key by key, and trainers
    count on that when they keep a reference to an inner dict.
    """
    if isinstance(target, list):
        keys, found = list(range(len(target))), dict(enumerate(loaded))
    else:
        keys, found = list(target), loaded
    by_text = {str(key): item for key, item in found.items()}  # DCP stores every key as text
    missing = []
    for key in keys:
        current, name = target[key], f"{prefix}{key}"
        if str(key) not in by_text:
            if not (isinstance(current, Mapping) and not current):  # DCP does not store an empty dict
                missing.append(name)
            continue
        new = by_text[str(key)]
        if new is current or isinstance(new, _ByStateDict):
            continue
        if _is_filled_by_key(current, new):
            missing += update_in_place(current, new, f"{name}.")
        elif isinstance(current, list) and isinstance(new, list):
            current[:] = new
        else:
            target[key] = new
    return missing


def _is_filled_by_key(current: Any, new: Any) -> bool:
    """Whether DCP would look inside this container. It takes a list without dicts as one value."""
    if isinstance(current, MutableMapping):
        return isinstance(new, Mapping)
    if isinstance(current, list) and isinstance(new, list):
        return any(isinstance(item, Mapping) for item in current)
    return False
