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
from shardfmt.interop.torch_save import allow_list
from shardfmt.interop.torch_save.allow_list import Maker, Record, Refused, safe_key, typed
from shardfmt.torch_compat import DICT_METADATA

__all__ = ["MAX_PICKLE_BYTES", "Refused", "unpickle", "unpickle_from"]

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
_HELPERS = ("copyreg._reconstructor", "copyreg.__newobj__", "builtins.getattr")
_TEXTS = (str, bytes, bytearray)
_FAULTS = (TypeError, ValueError, OverflowError, struct.error)


def unpickle(
    data: bytes,
    allowed: Mapping[str, object] | None = None,
    persistent: Callable[[Any], Any] | None = None,
    *,
    check_records: bool = True,
) -> Any:
    """The pickled object as a tree of plain data, in which a `Refused` stands for all else.

    `allowed` adds stand-ins to the allow-list, and `persistent` resolves persistent ids. Either may raise
    a TypeError or a ValueError for arguments that are wrong. Without `check_records`, the inside of a
    `Record` is left as the pickle made it: it may be endless, or contain itself.
    """
    return _interpret(_Machine(data, allowed or {}, persistent, check_records))


def unpickle_from(
    data: bytes, start: int, allowed: Mapping[str, object], persistent: Callable[[Any], Any] | None
) -> tuple[Any, int]:
    """Like `unpickle`, for one of several pickles in a row. Also returns where the next one starts."""
    machine = _Machine(data, allowed, persistent, check_records=True)
    machine.at = start
    return _interpret(machine), machine.at + 1


def _interpret(machine: _Machine) -> Any:
    try:
        return machine.tree(machine.run(), set())
    except UsageError as error:
        raise DamagedError(str(error)) from None
    except LookupError:
        fault = "it is cut short or out of order"
    except _FAULTS as error:
        fault = str(error)[:200]
    raise DamagedError(f"its pickle is not valid near byte {machine.at}: {fault}")


class _Machine:
    """The stack machine that a pickle is a program for, with stand-ins in place of classes and functions."""

    def __init__(
        self,
        data: bytes,
        allowed: Mapping[str, object],
        persistent: Callable[[Any], Any] | None,
        check_records: bool,
    ) -> None:
        self.data = data
        self.allowed = allowed
        self.persistent = persistent
        self.check_records = check_records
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
                raise ValueError(f"the opcode {code:#04x} is not one that Python writes for data")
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
        full = f"{allow_list.MODULE_SPELLINGS.get(module, module)}.{typed(name, str)[:_MAX_NAME]}"
        self.stack.append(self.allowed.get(full) or allow_list.ALLOWED.get(full) or Refused(full))

    def call(self, count: int) -> None:
        function, args, *_ = self.pop(count)  # no allowed class takes keywords
        if isinstance(function, Refused):
            self.stack.append(_class_made_by(function, args))
            return
        self.spend(len(typed(args, tuple)) + sum(map(_weight, args)))
        try:
            made = typed(function, Maker).make(*args)
        except TypeError:
            # An argument that we refused is no fault of the pickle's, and costs only this object.
            made = next((arg for arg in args if type(arg) is Refused), None)
            if made is None:
                raise
        self.stack.append(made)

    def build(self) -> None:
        """Only a record takes state, and an OrderedDict takes torch's `_metadata` from it."""
        state, target = self.stack.pop(), self.stack[-1]
        if type(target) is Record:
            target.state = state
        elif type(target) is OrderedDict:
            if type(state) is dict and (metadata := state.get(DICT_METADATA)) is not None:
                setattr(target, DICT_METADATA, metadata)
        elif not isinstance(target, Refused):
            raise TypeError(f"it sets the state of a {type(target).__name__}")

    def fill(self, count: int | None, kinds: tuple[type, ...], add: Callable[[Any, list[Any]], None]) -> None:
        items = self.pop(count)
        target = self.stack[-1]
        if type(target) in kinds:
            add(target, items)
        elif not isinstance(target, Refused):
            raise TypeError(f"it adds items to a {type(target).__name__}")

    def load_persistent(self) -> None:
        if self.persistent is None:
            raise ValueError("it refers to data outside itself")
        self.stack.append(self.persistent(self.stack.pop()))

    def tree(self, node: Any, around: set[int]) -> Any:
        """A copy that shares no container, so that callers can walk it without care."""
        kind = type(node)
        is_record = kind is Record and self.check_records and node.finish is None
        if kind not in MAPPINGS and kind not in COLLECTIONS and not is_record:
            leaf = _leaf(node)
            self.spend(1 + _weight(leaf))
            return leaf
        self.spend(1)
        if id(node) in around or len(around) >= _MAX_DEPTH:
            return Refused(f"a {kind.__name__}", f"contains itself or is nested over {_MAX_DEPTH} deep")
        around.add(id(node))
        copy: Any
        if is_record:
            copy = Record(node.name, self.tree(node.args, around))
            copy.state = self.tree(node.state, around)
        elif kind in MAPPINGS:
            copy = kind({self.tree(key, around): self.tree(item, around) for key, item in node.items()})
            if hasattr(node, DICT_METADATA):
                setattr(copy, DICT_METADATA, self.tree(getattr(node, DICT_METADATA), around))
        else:
            items = [self.tree(item, around) for item in node]
            copy = deque(items, node.maxlen) if kind is deque else kind(items)
        around.remove(id(node))
        return copy


def _class_made_by(function: Refused, args: object) -> Refused:
    """Some objects are pickled through a helper of Python's, whose first argument is the class to name."""
    if function.name in _HELPERS and type(args) is tuple and args and type(args[0]) is Refused:
        return args[0]
    return function


def _leaf(node: Any) -> Any:
    if type(node) is Maker:
        return Refused(node.name, "is a class or a function")
    if type(node) is Record and node.finish is not None:
        return node.finish(node)
    return node


def _weight(node: Any) -> int:
    """About how many items of work it takes to copy `node`."""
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


def _python2_text(data: bytes) -> str | bytes:
    """Python 2 had one type for text and bytes. As in `torch.load`, it is text if it is UTF-8."""
    try:
        return data.decode()
    except UnicodeError:
        return data


def _decimal(text: str) -> int:
    if text in ("00", "01"):  # how protocol 1 writes booleans
        return text == "01"
    return int(text.removesuffix("L"))


_text = partial(str, encoding="utf-8", errors="surrogatepass")
_signed = partial(int.from_bytes, byteorder="little", signed=True)

# Protocols 1 to 5, under the names that `pickletools` documents.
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
    b"I": lambda m: m.stack.append(_decimal(m.line())),  # INT
    b"L": lambda m: m.stack.append(_decimal(m.line())),  # LONG
    b"U": _sized(1, _python2_text),  # SHORT_BINSTRING
    b"T": _sized(4, _python2_text),  # BINSTRING
    b"o": lambda m: m.collect(None, lambda items: typed(items[0], Refused)),  # OBJ, of Python 2's old classes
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
