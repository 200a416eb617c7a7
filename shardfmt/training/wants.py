"""What one rank wants from a checkpoint, and all that stands in the way. Nothing is changed here."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardfmt.engine.source import Source
from shardfmt.engine.tensors import empty_tensor
from shardfmt.errors import UsageError
from shardfmt.format.catalogue import PerRankValue, TensorInfo, UnreadableValue
from shardfmt.format.dtypes import DType
from shardfmt.format.names import unescape
from shardfmt.format.strict_json import damaged
from shardfmt.layout.layout import whole_layout
from shardfmt.training.collect import same_elements
from shardfmt.training.held import Held, check_empty, stored_dtype
from shardfmt.training.pour import casts
from shardfmt.training.saved import Saved
from shardfmt.training.transfer import WINDOW_BYTES

ABSENT: Any = object()


class Fill(NamedTuple):
    name: str
    tensor: TensorInfo
    held: Held


class Wants:
    def __init__(self, source: Source, saved: Saved, cast: bool) -> None:
        self.source, self.saved, self.cast = source, saved, cast
        self.fills: list[Fill] = []
        self.actions: list[Callable[[], object]] = []
        """What to do, in order, once the tensors are filled."""
        self.notes: defaultdict[str, list[str]] = defaultdict(list)
        """Under "problems", "warnings", "rounds" or a field of the report."""
        self._at_address: dict[int, list[Fill]] = {}
        self._claimed: set[int] = set()
        self._absent: list[tuple[str, Held]] = []

    def problem(self, name: str, text: str) -> None:
        self.notes["problems"].append(f"{name}: {text}")

    def selected(self, name: str) -> bool:
        if not (wanted := self.saved.wanted(name)):
            self.notes["filtered"].append(name)
        return wanted

    def missing(self, name: str) -> None:
        self.notes["frozen" if name in self.saved.omitted else "missing"].append(name)

    def tensor(self, names: Sequence[str], held: Held) -> bool:
        """Fill `held` from the tensor that the checkpoint has under any of `names`, if it has one."""
        found = [(name, tensor) for name in names if (tensor := self.saved.tensor(name))]
        for name, tensor in found:
            self.saved.use(name)
            self.fill(name, tensor, held)
        if not found and names[0] in self.saved.stored:
            self.saved.use(names[0])
            self.problem(
                names[0], "the state has a tensor here, but the checkpoint has another kind of value"
            )
        elif not found:
            self._absent.append((names[0], held))
        return bool(found)

    def fill(self, name: str, tensor: TensorInfo, held: Held, *, exact: bool = True) -> None:
        if tensor.shape != held.layout.unsharded_shape:
            return self.problem(
                name, f"saved with the shape {tensor.shape}, but wanted as {held.layout.unsharded_shape}"
            )
        if tensor.dtype is not held.dtype and exact and not self._may_cast(name, tensor.dtype, held.dtype):
            return None
        if self.source.catalogue.partial and tensor.placement.plan(held.layout).missing:
            return self.problem(name, str(self.source.incomplete(tensor)))
        twin = self.twin(name, held)
        if twin is None:
            self.fills.append(Fill(name, tensor, held))
            self._at_address[_address(name, held)].append(self.fills[-1])
        elif twin.tensor.name != tensor.name and not self._equal(twin.tensor, tensor, held):
            self.problem(name, f"tied to {twin.name} in the state, but saved with other values")
        return None

    def _may_cast(self, name: str, saved: DType, wanted: DType) -> bool:
        change = f"saved as {saved}, but wanted as {wanted}"
        possible = "float4" not in change and "complex" not in saved.name
        if self.cast and possible:
            self.notes["cast"].append(name)
        else:
            self.problem(name, f"{change}; pass cast=True to convert it" if possible else change)
        return self.cast and possible

    def check_casts(self, name: str, saved: Any, current: Any) -> None:
        """Hold the tensors inside a value to the rule for all others."""
        for where, old, new in casts(name, saved, current):
            self._may_cast(where, stored_dtype(old), stored_dtype(new))

    def claim(self, address: int) -> bool:
        """Whether a value may be poured to an address, which it may if nothing else is loaded there."""
        free = address not in self._claimed and not self._at_address.get(address)
        self._claimed.add(address)
        return free

    def twin(self, name: str, held: Held) -> Fill | None:
        """The fill that already writes these very elements."""
        for fill in self._at_address.setdefault(_address(name, held), []):
            if same_elements(fill.held, held):
                return fill
        return None

    def _equal(self, first: TensorInfo, second: TensorInfo, held: Held) -> bool:
        streams = [self.source.stream(tensor, held.layout, WINDOW_BYTES) for tensor in (first, second)]
        return first.dtype is second.dtype and all(
            bytes(a) == bytes(b) for a, b in zip(*streams, strict=True)
        )

    def close(self) -> None:
        """A tied tensor is missing only if none of its names is there."""
        for name, held in self._absent:
            if self.twin(name, held) is None:
                self.missing(name)

    def whole(self, name: str) -> Any:
        """All that was saved under `name` as new objects, or ABSENT. Its tensors are filled later."""
        if name in self.saved.stored:
            return self._leaf(name) if self.selected(name) else ABSENT
        items = {part: self.whole(f"{name}/{part}") for part in self.saved.children(name)}
        found = {self.key(name, part): item for part, item in items.items() if item is not ABSENT}
        return self.container(name, found) if found else ABSENT

    def _leaf(self, name: str) -> Any:
        self.saved.use(name)
        value, tensor = self.saved.value(name), self.saved.tensor(name)
        if tensor is not None:
            self.source.check_backed(tensor, whole_layout(tensor.shape))
            fresh = empty_tensor(tensor.shape, tensor.dtype)
            self.fill(name, tensor, Held(fresh, whole_layout(tensor.shape), tensor.dtype, fresh))
            return fresh
        if isinstance(value, PerRankValue):
            self.problem(name, "saved for each rank; wrap it in PerRank to load it")
        elif isinstance(value, UnreadableValue):
            self.problem(name, f"{value.reason}; leave it out of the state, or exclude it")
        elif value is not None:
            return self.source.decode(value, name)
        return ABSENT

    def key(self, parent: str, part: str) -> str | int:
        """The Python key for a part of a name."""
        if parent not in self.saved.containers:
            return unescape(part)
        try:
            return int(part)
        except ValueError:
            raise UsageError(f"{parent} has integer keys, so {part} cannot be in it") from None

    def container(self, name: str, items: dict[Any, Any]) -> Any:
        kind = self.saved.containers.get(name)
        if kind not in ("list", "tuple"):
            return items
        ordered = [items[index] for index in sorted(items)]
        return ordered if kind == "list" else tuple(ordered)

    def malformed(self, name: str) -> Exception:
        return damaged(self.source.store.url(), f"{name} does not have the form that shardfmt gives it")


def _address(name: str, held: Held) -> int:
    if address := held.tensor.data_ptr():
        return address
    check_empty(name, held)
    return id(held.original)
