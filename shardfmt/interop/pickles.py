"""Reads pickles without importing or calling anything that they name.

Python's unpickler is not safe even with `find_class` replaced: it allocates whatever a length or a memo
index asks for, sets attributes on any object, and hashes keys of any depth. So the opcodes are run here.
"""

from __future__ import annotations

import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from shardfmt.errors import DamagedError, UsageError
from shardfmt.format.limits import MAX_NAME_KEYS, MAX_VALUE_DEPTH
from shardfmt.interop import pickle_types
from shardfmt.interop.pickle_types import Maker, Record, Refused, safe_key, typed

__all__ = ["MAX_PICKLE_BYTES", "Refused", "unpickle"]

MAX_PICKLE_BYTES = 256 << 20  # DCP's metadata for two million chunks
_MAX_DEPTH = MAX_NAME_KEYS + MAX_VALUE_DEPTH  # nothing deeper fits in a catalogue
_MAX_NAME = 200  # of a refused class, in a message

# A reference takes two bytes and may stand for any amount of data. So work is counted, in items, and a
# pickle may ask for only so much in proportion to its size.
_FREE_ITEMS = 1 << 20
_ITEMS_PER_BYTE = 2
_BYTES_PER_ITEM = 16

MAPPINGS = (dict, OrderedDict, Counter)
COLLECTIONS = (list, tuple, set, frozenset, deque)
_TEXTS = (str, bytes, bytearray)
_FAULTS = (TypeError, ValueError, LookupError, OverflowError, struct.error)


def unpickle(
    data: bytes, allowed: Mapping[str, object] | None = None, persistent: Callable[[Any], Any] | None = None
) -> Any:
    """The pickled object as a tree of plain data, in which a `Refused` stands for all else.

    `allowed` adds stand-ins to the allow-list, and `persistent` resolves persistent ids. Either may raise
    a TypeError or a ValueError for arguments that are wrong. The inside of a `Record` is left unchecked.
    """
    machine = _Machine(data, allowed or {}, persistent)
    try:
        return machine.tree(machine.run(), set())
    except UsageError as error:
        raise DamagedError(str(error)) from None
    except _FAULTS as error:
        fault = "it is cut short or out of order" if isinstance(error, LookupError) else str(error)[:200]
        raise DamagedError(f"its pickle is not valid near byte {machine.at}: {fault}") from None


class _Machine:
    def __init__(
        self, data: bytes, allowed: Mapping[str, object], persistent: Callable[[Any], Any] | None
    ) -> None:
        self.data, self.allowed, self.persistent = data, allowed, persistent
        self.at = 0
        self.stack: list[Any] = []
        self.marks: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.credit = _FREE_ITEMS + _ITEMS_PER_BYTE * len(data)

    def run(self) -> Any:
        data, stop = self.data, ord(".")
        while (code := data[self.at]) != stop:
            self.at += 1
            if code not in _OPCODES:
                raise ValueError(f"the opcode {code:#04x} is not one that Python 3 writes for data")
            _OPCODES[code](self)
        return self.stack.pop()

    def spend(self, items: int) -> None:
        self.credit -= items
        if self.credit < 0:
            raise DamagedError("its pickle refers to the same data so often that it cannot be spelled out")

    def take(self, count: int) -> bytes:
        start, self.at = self.at, self.at + count
        if self.at > len(self.data):
            self.at = start
            raise IndexError
        return self.data[start : self.at]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def line(self) -> str:
        return self.take(self.data.index(b"\n", self.at) + 1 - self.at)[:-1].decode()

    def mark(self) -> None:
        self.marks.append(self.stack)
        self.stack = []

    def pop(self, count: int | None) -> list[Any]:
        """The top `count` items, or all above the last mark."""
        if count is None:
            items, self.stack = self.stack, self.marks.pop()
            return items
        items = self.stack[-count:]
        if len(items) < count:
            raise IndexError
        del self.stack[-count:]
        return items

    def collect(self, count: int | None, make: Callable[..., Any]) -> None:
        items = self.pop(count)  # this may replace the stack
        self.stack.append(make(items))

    def find(self, module: object, name: object) -> None:
        module = typed(module, str)[:_MAX_NAME]
        full = f"{pickle_types.MODULE_SPELLINGS.get(module, module)}.{typed(name, str)[:_MAX_NAME]}"
        self.stack.append(self.allowed.get(full) or pickle_types.ALLOWED.get(full) or Refused(full))

    def call(self, count: int) -> None:
        function, args, *_ = self.pop(count)  # no allowed class takes keywords
        if type(function) is Refused:
            self.stack.append(function)
            return
        self.spend(len(typed(args, tuple)) + sum(map(_weight, args)))
        self.stack.append(typed(function, Maker).make(*args))

    def build(self) -> None:
        """Only a record takes state. That of an OrderedDict is torch's `_metadata`, which nothing needs."""
        state, target = self.stack.pop(), self.stack[-1]
        if type(target) is Record:
            target.state = state
        elif type(target) not in (Refused, OrderedDict):
            raise TypeError(f"it sets the state of a {type(target).__name__}")

    def fill(self, count: int | None, kinds: tuple[type, ...], add: Callable[[Any, list[Any]], None]) -> None:
        items = self.pop(count)
        target = self.stack[-1]
        if type(target) in kinds:
            add(target, items)
        elif type(target) is not Refused:
            raise TypeError(f"it adds items to a {type(target).__name__}")

    def load_persistent(self) -> None:
        if self.persistent is None:
            raise ValueError("it refers to data outside itself")
        self.stack.append(self.persistent(self.stack.pop()))

    def tree(self, node: Any, around: set[int]) -> Any:
        """A copy that shares no container, so that callers can walk it without care."""
        kind = type(node)
        if kind not in MAPPINGS and kind not in COLLECTIONS:
            leaf = _leaf(node)
            self.spend(1 + _weight(leaf))
            return leaf
        self.spend(1)
        if id(node) in around or len(around) >= _MAX_DEPTH:
            return Refused(f"a {kind.__name__}", f"contains itself or is nested over {_MAX_DEPTH} deep")
        around.add(id(node))
        copy: Any
        if kind in MAPPINGS:
            copy = kind({self.tree(key, around): self.tree(item, around) for key, item in node.items()})
        else:
            items = [self.tree(item, around) for item in node]
            copy = deque(items, node.maxlen) if kind is deque else kind(items)
        around.remove(id(node))
        return copy


def _leaf(node: Any) -> Any:
    if type(node) is Maker:
        return Refused(node.name, "is a class or a function")
    if type(node) is Record and node.name == pickle_types.NUMPY_ARRAY:
        return pickle_types.numpy_array(node)
    if type(node) is Record and node.name == pickle_types.NUMPY_DTYPE:
        return pickle_types.numpy_dtype(node)
    return node


def _weight(node: Any) -> int:
    kind = type(node)
    if kind in _TEXTS:
        return len(node) // _BYTES_PER_ITEM
    if kind in MAPPINGS or kind in COLLECTIONS:
        return len(node)
    if kind is int:
        return int(node.bit_length()) // (8 * _BYTES_PER_ITEM)
    if kind.__module__ == "numpy":
        return int(getattr(node, "nbytes", 0)) // _BYTES_PER_ITEM
    return 0


def _set_items(target: dict[Any, Any], items: list[Any]) -> None:
    for key, item in zip(items[::2], items[1::2], strict=True):
        target[safe_key(key)] = item


def _push(make: Callable[[], Any]) -> Callable[[_Machine], None]:
    return lambda m: m.stack.append(make())


def _sized(width: int, convert: Callable[[bytes], Any]) -> Callable[[_Machine], None]:
    return lambda m: m.stack.append(convert(m.take(m.number(width))))


def _fill(
    count: int | None, kinds: tuple[type, ...], add: Callable[[Any, list[Any]], None]
) -> Callable[[_Machine], None]:
    return lambda m: m.fill(count, kinds, add)


_text = partial(str, encoding="utf-8", errors="surrogatepass")
_signed = partial(int.from_bytes, byteorder="little", signed=True)

# Protocols 2 to 5, under the names that `pickletools` documents.
_BY_BYTE: dict[bytes, Callable[[_Machine], object]] = {
    b"\x80": lambda m: m.take(1),  # PROTO
    b"\x95": lambda m: m.take(8),  # FRAME
    b"(": _Machine.mark,
    b"0": lambda m: m.pop(1),  # POP
    b"1": lambda m: m.pop(None),  # POP_MARK
    b"N": _push(lambda: None),
    b"\x88": _push(lambda: True),
    b"\x89": _push(lambda: False),
    b"K": lambda m: m.stack.append(m.number(1)),  # BININT1
    b"M": lambda m: m.stack.append(m.number(2)),  # BININT2
    b"J": lambda m: m.stack.append(_signed(m.take(4))),  # BININT
    b"\x8a": _sized(1, _signed),  # LONG1
    b"\x8b": _sized(4, _signed),  # LONG4
    b"G": lambda m: m.stack.append(struct.unpack(">d", m.take(8))[0]),  # BINFLOAT
    b"\x8c": _sized(1, _text),  # SHORT_BINUNICODE
    b"X": _sized(4, _text),  # BINUNICODE
    b"\x8d": _sized(8, _text),  # BINUNICODE8
    b"C": _sized(1, bytes),  # SHORT_BINBYTES
    b"B": _sized(4, bytes),  # BINBYTES
    b"\x8e": _sized(8, bytes),  # BINBYTES8
    b"\x96": _sized(8, bytearray),  # BYTEARRAY8
    b")": _push(tuple),
    b"]": _push(list),
    b"}": _push(dict),
    b"\x8f": _push(set),
    b"t": lambda m: m.collect(None, tuple),
    b"\x85": lambda m: m.collect(1, tuple),
    b"\x86": lambda m: m.collect(2, tuple),
    b"\x87": lambda m: m.collect(3, tuple),
    b"\x91": lambda m: m.collect(None, lambda items: frozenset(map(safe_key, items))),
    b"a": _fill(1, (list, deque), lambda target, items: target.extend(items)),  # APPEND
    b"e": _fill(None, (list, deque), lambda target, items: target.extend(items)),  # APPENDS
    b"s": _fill(2, MAPPINGS, _set_items),  # SETITEM
    b"u": _fill(None, MAPPINGS, _set_items),  # SETITEMS
    b"\x90": _fill(None, (set,), lambda target, items: target.update(map(safe_key, items))),  # ADDITEMS
    b"q": lambda m: m.memo.__setitem__(m.number(1), m.stack[-1]),  # BINPUT
    b"r": lambda m: m.memo.__setitem__(m.number(4), m.stack[-1]),  # LONG_BINPUT
    b"\x94": lambda m: m.memo.__setitem__(len(m.memo), m.stack[-1]),  # MEMOIZE
    b"h": lambda m: m.stack.append(m.memo[m.number(1)]),  # BINGET
    b"j": lambda m: m.stack.append(m.memo[m.number(4)]),  # LONG_BINGET
    b"c": lambda m: m.find(m.line(), m.line()),  # GLOBAL
    b"\x93": lambda m: m.find(*m.pop(2)),  # STACK_GLOBAL
    b"R": lambda m: m.call(2),  # REDUCE
    b"\x81": lambda m: m.call(2),  # NEWOBJ
    b"\x92": lambda m: m.call(3),  # NEWOBJ_EX
    b"b": _Machine.build,
    b"Q": _Machine.load_persistent,  # BINPERSID
}
_OPCODES = {code[0]: action for code, action in _BY_BYTE.items()}
