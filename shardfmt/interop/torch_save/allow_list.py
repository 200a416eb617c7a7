"""The allow-list: the names that a pickle may use, and the inert things that stand in for them."""

from __future__ import annotations

import math
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, TypeVar

from shardfmt.format.dtypes import BY_NAME, DType
from shardfmt.layout.layout import as_shape

T = TypeVar("T")

_MAX_KEY_PARTS = 64  # hashing a tuple recurses in C, and visits a shared part each time
_MAX_KEY_BITS = 64  # wider integers can be chosen so that all their hashes collide
_NUMPY_CODE = re.compile(r"[biu]1|[iuf][248]|c(8|16)|[SU][1-9][0-9]{0,5}")


@dataclass(frozen=True)
class Refused:
    """Takes the place of something that cannot be read without running code."""

    name: str
    why: str = "is not on the allow-list for pickles"

    @property
    def reason(self) -> str:
        return f"it holds {self.name}, which {self.why}"


@dataclass(frozen=True)
class Maker:
    """Stands in for a class or function. Where the pickle calls that, `make` gets the arguments."""

    name: str
    make: Callable[..., Any]


class Record:
    """An instance of an allowed class: the arguments and the state that the pickle gives it.

    With `finish`, it is replaced by what that makes of it, once the whole pickle is read.
    """

    __slots__ = ("args", "finish", "name", "state")

    def __init__(
        self, name: str, args: tuple[Any, ...], finish: Callable[[Record], Any] | None = None
    ) -> None:
        self.name = name
        self.args = args
        self.finish = finish
        self.state: Any = None


def makers(functions: dict[str, Callable[..., Any]]) -> dict[str, Maker]:
    """Allow the named functions, each with what is called in its place."""
    return {name: Maker(name, function) for name, function in functions.items()}


def records(names: Iterable[str], finish: Callable[[Record], Any] | None = None) -> dict[str, Maker]:
    """Allow classes whose instances are kept as a `Record`."""

    def maker(name: str) -> Maker:
        return Maker(name, lambda *args: Record(name, args, finish))

    return {name: maker(name) for name in names}


def typed(value: object, kind: type[T]) -> T:
    """`value`, if it is of exactly this type. The error never prints it, since it may be endless."""
    if type(value) is not kind:
        raise TypeError(f"a {type(value).__name__} stands where a {kind.__name__} belongs")
    return value


def integers(value: object) -> tuple[int, ...]:
    return tuple([typed(item, int) for item in typed(value, tuple)])


def safe_key(key: Any) -> Any:
    """`key` if hashing it is quick, and else a `Refused`."""
    if type(key) is str:
        return key
    parts = [key]
    for part in parts:
        if type(part) in (tuple, frozenset):
            if len(parts) + len(part) > _MAX_KEY_PARTS:
                return Refused("a key", f"has more than {_MAX_KEY_PARTS} parts")
            parts += part
        elif type(part) is int and part.bit_length() > _MAX_KEY_BITS:
            return Refused("a key", f"has more than {_MAX_KEY_BITS} bits")
    return key


def _members(items: object) -> list[Any]:
    return [safe_key(item) for item in typed(items, list)]


def _ordered_dict(pairs: Any = ()) -> OrderedDict[Any, Any]:
    return OrderedDict((safe_key(key), item) for key, item in pairs)


def _counter(counts: Any = None) -> Counter[Any]:
    return Counter(None if counts is None else typed(counts, dict))


def _latin1(text: object, encoding: object) -> bytes:
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("bytes are in another encoding than latin1")
    return typed(text, str).encode("latin1")


def _bytes(data: object = b"", encoding: object = None) -> bytes:
    if encoding is None:
        return typed(data, bytes)
    return _latin1(data, encoding)


def _device(kind: object, index: object = None) -> str:
    if index is None:
        return typed(kind, str)
    return f"{typed(kind, str)}:{typed(index, int)}"


def _path(kind: type) -> Callable[..., Any]:
    return lambda *parts: kind(*[typed(part, str) for part in parts])


def _numpy_dtype(record: object) -> Any:
    """The dtype that a record describes. numpy gets only a code that is known to be plain."""
    import numpy

    dtype = typed(record, Record)
    code, order = typed(dtype.args[0], str), typed(typed(dtype.state, tuple)[1], str)
    if not _NUMPY_CODE.fullmatch(code) or order not in ("<", ">", "|", "="):
        return Refused(f"numpy's dtype {code[:20]}", "is not one of numbers, booleans or strings")
    return numpy.dtype(order + code)


def _array(data: Any, record: object, shape: object, order: object) -> Any:
    import numpy

    dtype, sizes = _numpy_dtype(record), as_shape(integers(shape))
    if isinstance(dtype, Refused):
        return dtype
    if type(data) is str:  # Python 2's bytes, which happened to be valid UTF-8
        data = data.encode(errors="surrogatepass")
    if type(data) not in (bytes, bytearray) or len(data) != math.prod(sizes) * dtype.itemsize:
        raise ValueError("the data of an array does not fit its shape")
    if dtype.kind == "U" and numpy.frombuffer(data, f"{dtype.str[0]}u4").max(initial=0) > 0x10FFFF:
        raise ValueError("an array of strings holds a number that is no Unicode character")
    return numpy.frombuffer(bytes(data), dtype).reshape(sizes, order="F" if order == "F" else "C")


def _numpy_array(record: Record) -> Any:
    """The array that a record describes."""
    if len(typed(record.state, tuple)) > 5:  # a subclass adds state of its own, such as a mask
        return Refused("a subclass of numpy.ndarray")
    _, shape, dtype, fortran, data = record.state
    return _array(data, dtype, shape, "F" if fortran is True else "C")


def _numpy_scalar(dtype: object, data: object) -> Any:
    array = _array(data, dtype, (), "C")
    return array if isinstance(array, Refused) else array[()]


def _buffer_content(record: Record) -> bytes:
    """The bytes in an `io.BytesIO`, as users of DCP and Transformer Engine wrap what they serialize."""
    return typed(typed(record.state, tuple)[0], bytes)


ALLOWED: dict[str, Maker | DType] = {
    **{f"torch.{name}": dtype for name, dtype in BY_NAME.items()},
    **records(["_io.BytesIO"], _buffer_content),
    **records(["numpy.dtype"], _numpy_dtype),
    **records(["numpy.core.multiarray._reconstruct"], _numpy_array),
    **makers(
        {
            "builtins.set": lambda items: set(_members(items)),
            "builtins.frozenset": lambda items: frozenset(_members(items)),
            "builtins.bytes": _bytes,
            "builtins.bytearray": lambda *args: bytearray(_bytes(*args)),
            "builtins.complex": lambda real, imag: complex(typed(real, float), typed(imag, float)),
            "_codecs.encode": _latin1,
            "collections.OrderedDict": _ordered_dict,
            "collections.Counter": _counter,
            "collections.defaultdict": lambda factory=None: {},
            "collections.deque": lambda items=(), maxlen=None: deque(items, maxlen),
            "pathlib.PosixPath": _path(PurePosixPath),
            "pathlib.PurePosixPath": _path(PurePosixPath),
            "pathlib.WindowsPath": _path(PureWindowsPath),
            "torch.Size": integers,
            "torch.device": _device,
            "numpy.core.multiarray.scalar": _numpy_scalar,
            "numpy.core.numeric._frombuffer": _array,
        }
    ),
}

MODULE_SPELLINGS = {
    "__builtin__": "builtins",  # protocol 2, which torch.save uses
    "copy_reg": "copyreg",
    "pathlib._local": "pathlib",  # Python 3.13
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
}
