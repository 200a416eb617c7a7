"""What one rank has to save, and the compact form in which it tells rank 0."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

from shardfmt.distributed.messages import decode, encode
from shardfmt.format.catalogue import ContainerKind
from shardfmt.format.layouts import decode_hint, decode_layout, encode_hint, encode_layout
from shardfmt.format.strict_json import Json, dumps, loads
from shardfmt.layout import Axes, Hint, Layout

INLINE_BYTES = 64 << 10  # larger values go to a data file, so that the manifest stays small

ValueKind = Literal["inline", "empty", "merged", "large", "per_rank", "attachment"]


class TensorSpec(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A tensor of which a rank holds a shard."""

    name: str
    dtype: str
    slot: int
    """The index of its layout in the local plan, and of its hint in the schema."""
    lenient: bool = False
    """Whether replicas may differ, as a module's buffers do."""


class ValueSpec(NamedTuple):
    name: str
    kind: ValueKind
    over: tuple[str, ...] | None = None
    """The axes that a per-rank value varies over, unless it varies over all."""


class Schema(NamedTuple):
    """The part of a local plan that all ranks of a pipeline stage have in common."""

    tensors: tuple[TensorSpec, ...]
    hints: tuple[Hint | None, ...]
    values: tuple[ValueSpec, ...] = ()
    aliases: tuple[tuple[str, str], ...] = ()
    containers: tuple[tuple[str, ContainerKind], ...] = ()
    omitted: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What the manifest records of the state's form. See `format/state_notes.py`."""


class LocalPlan(NamedTuple):
    """The names, dtypes and layouts of what one rank has to save. It holds no data."""

    schema: Schema
    layouts: tuple[Layout, ...]
    mesh: Axes = ()
    place: int = 0
    """This rank's row-major place on the mesh."""


class EncodedLocalPlan(NamedTuple):
    """A local plan as it travels. Schema and layouts are text, so rank 0 parses each distinct one once."""

    schema: str
    layouts: list[str]
    mesh: Axes
    place: int


class _EncodedSchema(NamedTuple):
    tensors: tuple[TensorSpec, ...]
    hints: list[Json]
    values: tuple[ValueSpec, ...]
    aliases: tuple[tuple[str, str], ...]
    containers: tuple[tuple[str, ContainerKind], ...]
    omitted: tuple[str, ...]
    notes: tuple[str, ...]


def by_schema(local_plans: Iterable[tuple[int, LocalPlan]]) -> list[tuple[Schema, list[int]]]:
    """The ranks that share each schema object, in order of their lowest."""
    groups: dict[int, tuple[Schema, list[int]]] = {}
    for rank, local_plan in local_plans:
        _, ranks = groups.setdefault(id(local_plan.schema), (local_plan.schema, []))
        ranks.append(rank)
    return list(groups.values())


def encode_local_plan(local_plan: LocalPlan) -> EncodedLocalPlan:
    schema = local_plan.schema
    hints = [None if hint is None else encode_hint(hint) for hint in schema.hints]
    encoded = _EncodedSchema(
        schema.tensors, hints, schema.values, schema.aliases, schema.containers, schema.omitted, schema.notes
    )
    layouts = [dumps(encode_layout(layout)).decode() for layout in local_plan.layouts]
    return EncodedLocalPlan(encode(encoded).decode(), layouts, local_plan.mesh, local_plan.place)


class LocalPlanDecoder:
    """Decodes the local plans of many ranks. Those that have the same schema or layout share its object."""

    def __init__(self) -> None:
        self._schemas: dict[str, Schema] = {}
        self._layouts: dict[str, Layout] = {}

    def __call__(self, encoded: EncodedLocalPlan) -> LocalPlan:
        if encoded.schema not in self._schemas:
            self._schemas[encoded.schema] = _decode_schema(encoded.schema)
        for text in encoded.layouts:
            if text not in self._layouts:
                self._layouts[text] = decode_layout(loads(text.encode()))
        layouts = tuple([self._layouts[text] for text in encoded.layouts])
        return LocalPlan(self._schemas[encoded.schema], layouts, encoded.mesh, encoded.place)


def _decode_schema(text: str) -> Schema:
    schema = decode(text.encode(), _EncodedSchema)
    hints = tuple([None if hint is None else decode_hint(hint) for hint in schema.hints])
    return Schema(
        schema.tensors, hints, schema.values, schema.aliases, schema.containers, schema.omitted, schema.notes
    )
