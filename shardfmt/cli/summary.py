"""What `inspect` prints for a person."""

import json
import re
from collections import Counter
from typing import Any

from shardfmt.cli.output import counted, emit, notify, print_table, say, size_text
from shardfmt.cli.picture import draw

_UNFOLDED = 40  # with more tensors than this, those that are alike share a line
_VALUE_WIDTH = 80
_NUMBER = re.compile(r"(?<=[./])\d+(?=[./]|$)")
_STATE = re.compile(r"(.*/state/[^/]+/)([^/]+)")


def print_pictures(tensors: dict[str, Any]) -> None:
    for name, tensor in tensors.items():
        say(f"{name}  {tensor['dtype']} {tuple(tensor['shape'])}  {_division(tensor)}")
        for line in draw(tensor["shape"], tensor["placement"]) if tensor["placement"] else ():
            emit(f"  {line}")
        say()


def print_summary(summary: dict[str, Any]) -> None:
    tensors, mesh = summary["tensors"], ", ".join(f"{axis}={size}" for axis, size in summary["mesh"].items())
    part = " (one node's part)" if summary["partial"] else ""
    say(summary["path"])
    facts = [
        f"{summary['format']} {summary['version']}".strip() + part,
        mesh,
        counted(len(tensors), "tensor"),
    ]
    say("; ".join([*filter(None, facts), size_text(summary["bytes"])]))
    sections: list[list[tuple[object, ...]]] = [
        _tensor_rows(tensors),
        [(alias, f"tied to {target}") for alias, target in summary["aliases"].items()],
        [(name, _value_text(value)) for name, value in summary["values"].items()],
        [("metadata", _value_text({"value": summary["metadata"]}))] if summary["metadata"] else [],
        [(name, "attached file") for name in summary["attachments"]],
    ]
    for section in filter(None, sections):
        say()
        print_table(section)
    notify(summary["notices"])


def _tensor_rows(tensors: dict[str, Any]) -> list[tuple[object, ...]]:
    """In a large checkpoint, layers share a line, and so do the kinds of a parameter's optimizer state."""
    fold = len(tensors) > _UNFOLDED
    counts = Counter(
        (_NUMBER.sub("*", name) if fold else name, tensor["dtype"], tuple(tensor["shape"]), _division(tensor))
        for name, tensor in tensors.items()
    )
    lines: dict[tuple[Any, ...], list[str]] = {}
    for (name, *facts), count in counts.items():
        state = _STATE.fullmatch(name) if fold else None
        stem, kind = state.groups() if state else (name, "")
        lines.setdefault((stem, count, *facts), []).append(kind)
    return [
        (stem + (f"{{{','.join(kinds)}}}" if kinds[1:] else kinds[0]) + f" (x{count})" * (count > 1), *facts)
        for (stem, count, *facts), kinds in lines.items()
    ]


def _division(tensor: dict[str, Any]) -> str:
    rules = [
        f"{rule['axis']}: flat"
        if rule["type"] == "flat"
        else f"{rule['axis']}: dim {rule['dim']}{_fused(rule)}"
        for rule in tensor["rules"]
    ]
    return ", ".join([counted(tensor["pieces"], "piece"), *rules])


def _fused(rule: dict[str, Any]) -> str:
    return f" as {'+'.join(map(str, rule['chunks']))}" if "chunks" in rule else ""


def _value_text(value: dict[str, Any]) -> str:
    if "per_rank" in value:
        return "one for each rank of " + ", ".join(
            f"{axis}={size}" for axis, size in value["per_rank"].items()
        )
    if "value" not in value:
        return f"in {value['file']}" if "file" in value else f"unreadable: {value['unreadable']}"
    text = json.dumps(_untagged(value["value"]))
    return text if len(text) <= _VALUE_WIDTH else f"{text[: _VALUE_WIDTH - 3]}..."


def _untagged(tree: Any) -> Any:
    """A value without the tags that say which container it is, and with group settings ahead of names."""
    if isinstance(tree, list):
        return list(map(_untagged, tree))
    if not isinstance(tree, dict):
        return tree
    if isinstance(groups := tree.get("$per_group"), list):
        return [_untagged(group.get("value") if isinstance(group, dict) else group) for group in groups]
    if len(tree) == 1 and tree.keys() <= {"$tuple", "$set", "$size", "$progress", "$path", "$float"}:
        return _untagged(*tree.values())
    return {key: _untagged(item) for key, item in tree.items()}
