"""What each rank has to save, in the folded form in which ranks exchange it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from shardfmt.format.catalogue import ContainerKind
from shardfmt.format.layouts import decode_hint, decode_layout, encode_hint, encode_layout
from shardfmt.format.strict_json import Json, dumps, loads
from shardfmt.layout import Axes, Hint, Layout

INLINE_BYTES = 64 << 10  # larger values go to a data file, so that the manifest stays small

ValueKind = Literal["inline", "empty", "merged", "large", "per_rank", "attachment"]


class TensorOffer(NamedTuple):
    name: str
    dtype: str
    slot: int
    """The index of its layout in the offer, and of its hint in the schema."""
    lenient: bool = False
    """Whether replicas may differ, as a module's buffers do."""


class ValueOffer(NamedTuple):
    name: str
    kind: ValueKind
    over: tuple[str, ...] | None = None
    """The axes that a per-rank value varies over, unless it varies over all."""


class Schema(NamedTuple):
    """The part of an offer that all ranks of a pipeline stage have in common."""

    tensors: tuple[TensorOffer, ...]
    hints: tuple[Hint | None, ...]
    values: tuple[ValueOffer, ...] = ()
    aliases: tuple[tuple[str, str], ...] = ()
    containers: tuple[tuple[str, ContainerKind], ...] = ()
    omitted: tuple[str, ...] = ()


class Offer(NamedTuple):
    schema: Schema
    layouts: tuple[Layout, ...]
    mesh: Axes = ()
    place: int = 0
    """This rank's row-major place on the mesh."""


def by_schema(offers: Iterable[tuple[int, Offer]]) -> list[tuple[Schema, list[int]]]:
    """The ranks that share each schema object, in order of their lowest."""
    groups: dict[int, tuple[Schema, list[int]]] = {}
    for rank, offer in offers:
        groups.setdefault(id(offer.schema), (offer.schema, []))[1].append(rank)
    return list(groups.values())


def encode_offer(offer: Offer) -> Json:
    """Schema and layouts go as text, so that rank 0 parses each distinct one once."""
    hints = [hint and encode_hint(hint) for hint in offer.schema.hints]
    schema = dumps([offer.schema.tensors, hints, *offer.schema[2:]]).decode()
    return [
        schema,
        [dumps(encode_layout(layout)).decode() for layout in offer.layouts],
        offer.mesh,
        offer.place,
    ]


class OfferDecoder:
    def __init__(self) -> None:
        self._schemas: dict[str, Schema] = {}
        self._layouts: dict[str, Layout] = {}

    def __call__(self, message: Json) -> Offer:
        schema, layouts, mesh, place = message
        if schema not in self._schemas:
            self._schemas[schema] = _decode_schema(schema)
        for text in layouts:
            if text not in self._layouts:
                self._layouts[text] = decode_layout(loads(text.encode()))
        held = tuple([self._layouts[text] for text in layouts])
        return Offer(self._schemas[schema], held, tuple(map(tuple, mesh)), place)


def _decode_schema(text: str) -> Schema:
    tensors, hints, values, aliases, containers, omitted = loads(text.encode())
    return Schema(
        tuple([TensorOffer(*tensor) for tensor in tensors]),
        tuple([hint and decode_hint(hint) for hint in hints]),
        tuple([ValueOffer(name, kind, None if over is None else tuple(over)) for name, kind, over in values]),
        tuple(map(tuple, aliases)),
        tuple(map(tuple, containers)),
        tuple(omitted),
    )
