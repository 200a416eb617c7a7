"""Random changes to JSON trees, texts, pickles and containers, which leave the layers around them valid."""

import copy
import io
import json
import pickletools
import random
import re
import struct
import zipfile
from collections.abc import Iterator

from tools.conformance.corpus import Json

# fmt: off
NUMBERS = [-1, 0, 1, 2, 3, 7, 33, 1024, 2**20 + 1, 2**31, 2**40, 2**50,
           2**53 - 1, 2**53, 2**63, 2**64, -(2**63)]
# Strings that are bad as paths, names, text or numbers, and then words that mean something in the format.
STRINGS = ["", "/", "..", "../x", "/abs", "%", "a/0", "\0", "\x1b[2J", "\ud800", "\u0662",
           "x" * 5000, "9" * 5000,
           "F4", "F4_X2", "F64", "U8", "tp", "pp", "dp", "flat", "split", "list", "partial",
           "<U1", "|S999999"]
KEYS = ["flat_range", "chunks", "unit", "repeat", "pad_to", "balanced", "hint", "rank", "file", "mesh", "run",
        "$tuple", "$set", "$frozenset", "$dict", "$counter", "$size", "$progress", "$per_group", "$complex"]
OTHERS = [None, True, False, 0.5, 1.0, 1e308, 10**400, [], {}, [[]], [0, 0], {"$int": "0x" + "f" * 4000}]
# The instructions of a pickle that take no argument.
_OPCODES = [b"N", b")", b"]", b"}", b"(", b"\x88", b"\x8f", b"0", b"2", b"R",
            b"b", b"Q", b"a", b"s", b"t", b"\x85"]
# fmt: on


def _slots(tree: Json) -> Iterator[tuple[Json, str | int]]:
    """Each container in `tree`, with each of its keys."""
    if isinstance(tree, dict | list):
        for key in tree.keys() if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from _slots(tree[key])


def _anything(rng: random.Random) -> Json:
    return copy.deepcopy(rng.choice(rng.choice([NUMBERS, STRINGS, OTHERS])))


def _similar(old: Json, rng: random.Random) -> Json:
    """Another value, of the same type if `old` is a number, a string or a boolean."""
    if type(old) is int:
        return rng.choice([old + 1, old - 1, old * 2, rng.choice(NUMBERS), rng.choice(NUMBERS)])
    if type(old) is str:
        return rng.choice(
            [rng.choice(STRINGS), text(old.encode(errors="replace"), rng).decode(errors="replace")]
        )
    if type(old) is bool:
        return not old
    return _anything(rng)


def tree(root: Json, rng: random.Random) -> Json:
    """Change `root` in place. Most changes keep the type, so that they get past the first check."""
    slots = list(_slots(root))
    if not slots:
        return root
    parent, key = rng.choice(slots)
    action = rng.choice(["similar"] * 5 + ["anything", "borrow", "borrow", "delete", "add", "move", "wrap"])
    if action == "similar":
        parent[key] = _similar(parent[key], rng)
    elif action == "anything":
        parent[key] = _anything(rng)
    elif action == "borrow":
        parent[key] = copy.deepcopy(rng.choice([p[k] for p, k in slots if k == key or rng.random() < 0.02]))
    elif action == "delete":
        del parent[key]
    elif action == "wrap":
        parent[key] = rng.choice([[parent[key]], {rng.choice(KEYS): [parent[key]]}])
    elif isinstance(parent, list):
        item = parent.pop(key) if action == "move" else copy.deepcopy(parent[key])
        parent.insert(rng.randint(0, len(parent)), item)
    elif action == "move":
        parent[rng.choice([rng.choice(KEYS), _similar(key, rng)])] = parent.pop(key)
    else:
        parent[rng.choice(KEYS)] = _anything(rng)
    return root


def text(data: bytes, rng: random.Random) -> bytes:
    """Replace one word or number, or damage a few bytes."""
    words = list(re.finditer(rb"[0-9]+|[A-Za-z_]+", data))
    if words and rng.random() < 0.6:
        word = rng.choice(words)
        new = rng.choice(
            [rng.choice(words)[0], json.dumps(_anything(rng)).encode(), b"%d" % rng.choice(NUMBERS)]
        )
        return data[: word.start()] + new + data[word.end() :]
    at, length = rng.randint(0, len(data)), rng.choice([1, 1, 2, 4, 8])
    fill = rng.choice(
        [rng.randbytes(length), b"\xff" * length, b"\0" * length, b"", data[at : at + length] * 2]
    )
    if rng.random() < 0.05:
        return data[:at]
    return data[:at] + fill + data[at + length :]


def json_text(data: bytes, rng: random.Random) -> bytes:
    """Change a JSON text, usually so that it is still JSON."""
    if rng.random() < 0.2:
        return text(data, rng)
    holder = tree([json.loads(data)], rng)  # in a list, so that the root itself can be changed too
    return json.dumps(holder[0] if holder else None, separators=(",", ":")).encode()


def pickle(data: bytes, rng: random.Random) -> bytes:
    """Change one instruction. Frames are dropped, since their lengths would no longer hold."""
    listed = list(pickletools.genops(data))
    stops = [start for _, _, start in listed[1:]] + [len(data)]
    ops = [
        (arg, data[start:stop])
        for (op, arg, start), stop in zip(listed, stops, strict=True)
        if op.name != "FRAME"
    ]
    at = rng.randrange(len(ops))
    arg, old = ops[at]
    choices = [b"", old * 2, rng.choice(ops)[1], rng.choice(_OPCODES), old + b"0" + rng.choice(_OPCODES)]
    if type(arg) is int:
        number = _similar(arg, rng).to_bytes(16, "little", signed=True)
        choices += [b"\x8a\x10" + number, old[:1] + number[: len(old) - 1]] * 4
    elif type(arg) is str:
        similar = rng.choice([_similar(arg, rng), *(other for other, _ in ops if type(other) is str)])
        encoded = similar.encode(errors="surrogatepass")
        choices += [b"X" + struct.pack("<I", len(encoded)) + encoded] * 6
    ops[at] = (None, rng.choice(choices))
    return b"".join(code for _, code in ops)


def archive(data: bytes, rng: random.Random) -> bytes:
    """Change the pickle of a torch file, or another of its records, under a valid CRC."""
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(output, "w") as new:
        other = rng.choice(old.namelist()) if rng.random() < 0.15 else None
        for name in old.namelist():
            content = old.read(name)
            if name == other:
                content = text(content, rng)
            elif other is None and name.endswith("data.pkl"):
                content = pickle(content, rng)
            new.writestr(name, content)
    return output.getvalue()


def foreign_file(name: str, data: bytes, rng: random.Random) -> bytes:
    """Change a file of another format, usually inside whatever container its name shows."""
    if rng.random() < 0.15:
        return text(data, rng)
    if name.endswith(".safetensors"):
        end = 8 + int.from_bytes(data[:8], "little")
        header = json_text(data[8:end], rng)
        return len(header).to_bytes(8, "little") + header + data[end:]
    changers = {".json": json_text, ".metadata": pickle, ".pt": archive}
    for ending, change in changers.items():
        if name.endswith(ending):
            return change(data, rng)
    return text(data, rng)
