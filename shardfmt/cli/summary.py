"""What `inspect` prints for a person."""

import json
import re
from collections import Counter, defaultdict
from typing import Any

from shardfmt.cli.output import counted, emit, print_table, say, size_text
from shardfmt.cli.picture import draw

_MOST_SINGLE_ROWS = 40  # with more tensors than this, those that are alike share a line
_VALUE_WIDTH = 80
_LAYER_NUMBER = re.compile(r"(?<=[./])\d+(?=[./]|$)")
_OPTIMIZER_STATE = re.compile(r"(.*/state/[^/]+/)([^/]+)")
_QUIET_TAGS = {"$tuple", "$set", "$size", "$progress", "$path", "$float"}

_Row = tuple[object, ...]


def print_pictures(tensors: dict[str, Any]) -> None:
    for name, tensor in tensors.items():
        say(f"{name}  {tensor['dtype']} {tuple(tensor['shape'])}  {_division(tensor)}")
        if tensor["placement"]:
            for line in draw(tensor["shape"], tensor["placement"]):
                emit(f"  {line}")
        say()


def print_summary(summary: dict[str, Any]) -> None:
    say(summary["path"])
    say(_headline(summary))
    sections: list[list[_Row]] = [
        _tensor_rows(summary["tensors"]),
        [(alias, f"tied to {target}") for alias, target in summary["aliases"].items()],
        [(name, _value_text(value)) for name, value in summary["values"].items()],
    ]
    if summary["metadata"]:
        sections.append([("metadata", _short_json(summary["metadata"]))])
    sections.append([(name, "attached file") for name in summary["attachments"]])
    for section in sections:
        if section:
            say()
            print_table(section)


def _headline(summary: dict[str, Any]) -> str:
    kind = f"{summary['format']} {summary['version']}".strip()
    if summary["partial"]:
        kind += " (one node's part)"
    facts = [kind, _mesh_text(summary["mesh"]), counted(len(summary["tensors"]), "tensor")]
    return "; ".join([*filter(None, facts), _sizes_text(summary)])


def _sizes_text(summary: dict[str, Any]) -> str:
    """The size of the tensors, and for our own format that of the files which hold them."""
    text = size_text(summary["bytes"])
    if "stored_bytes" in summary:
        text += f", stored in {size_text(summary['stored_bytes'])}"
    if summary.get("shared_bytes"):
        text += f", of which {size_text(summary['shared_bytes'])} in the run's shared files"
        text += f"; {size_text(summary['exclusive_bytes'])} exclusive to this step"
    return text


def _mesh_text(mesh: dict[str, int]) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in mesh.items())


def _tensor_rows(tensors: dict[str, Any]) -> list[_Row]:
    rows = [(name, item["dtype"], tuple(item["shape"]), _division(item)) for name, item in tensors.items()]
    if len(rows) <= _MOST_SINGLE_ROWS:
        return list(rows)
    # Layers that are alike share a line, and so do the kinds of a parameter's optimizer state.
    layer_counts = Counter((_LAYER_NUMBER.sub("*", row[0]), row[1:]) for row in rows)
    state_keys: defaultdict[tuple[Any, ...], list[str]] = defaultdict(list)
    for (name, facts), count in layer_counts.items():
        state = _OPTIMIZER_STATE.fullmatch(name)
        stem, key = state.groups() if state else (name, "")
        state_keys[stem, count, facts].append(key)
    return [(_shared_name(stem, keys, count), *facts) for (stem, count, facts), keys in state_keys.items()]


def _shared_name(stem: str, keys: list[str], count: int) -> str:
    """As in `optimizer/state/*.weight/{exp_avg,exp_avg_sq} (x11)`."""
    name = stem + keys[0]
    if len(keys) > 1:
        name = stem + "{" + ",".join(keys) + "}"
    if count > 1:
        name += f" (x{count})"
    return name


def _division(tensor: dict[str, Any]) -> str:
    return ", ".join([counted(tensor["pieces"], "piece"), *map(_rule_text, tensor["rules"])])


def _rule_text(rule: dict[str, Any]) -> str:
    if rule["type"] == "flat":
        return f"{rule['axis']}: flat"
    text = f"{rule['axis']}: dim {rule['dim']}"
    if "chunks" in rule:
        text += " as " + "+".join(map(str, rule["chunks"]))
    return text


def _value_text(value: dict[str, Any]) -> str:
    if "value" in value:
        return _short_json(value["value"])
    if "per_rank" in value:
        return f"one for each rank of {_mesh_text(value['per_rank'])}"
    if "file" in value:
        return f"in {value['file']}"
    return f"unreadable: {value['unreadable']}"


def _short_json(tree: Any) -> str:
    text = json.dumps(_untagged(tree))
    if len(text) > _VALUE_WIDTH:
        return text[: _VALUE_WIDTH - 3] + "..."
    return text


def _untagged(tree: Any) -> Any:
    """An encoded value without the tags that only name a container, and without its groups' parameters."""
    if isinstance(tree, list):
        return [_untagged(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if isinstance(groups := tree.get("$per_group"), list):
        return [_untagged(group.get("value") if isinstance(group, dict) else group) for group in groups]
    if len(tree) == 1 and tree.keys() <= _QUIET_TAGS:
        (body,) = tree.values()
        return _untagged(body)
    return {key: _untagged(item) for key, item in tree.items()}
