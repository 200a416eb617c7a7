"""Works out, for one architecture, how each tensor of a model layout is put together from the parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardfmt.errors import MismatchError
from shardfmt.interop.families.architecture import Architecture, Heads, ParameterSpec
from shardfmt.interop.families.layouts import EMBEDDING, HEAD, ModelLayout, Stored
from shardfmt.interop.families.view import Block
from shardfmt.layout import Shape, Split
from shardfmt.layout.boxes import full_box


class Assembly(NamedTuple):
    """One tensor of a layout, in terms of the canonical parameters."""

    shape: Shape
    parts: tuple[str, ...]
    """The canonical names. The `part` of a block counts through them."""
    part_shapes: tuple[Shape, ...]
    blocks: tuple[Block, ...]
    split: Split | None
    present: bool
    """Whether the config calls for it."""

    @property
    def is_plain(self) -> bool:
        """Whether it is one parameter, as that is."""
        dims = tuple(range(len(self.shape)))
        return len(self.blocks) == 1 and self.blocks[0].dims == dims

    @property
    def is_vocabulary(self) -> bool:
        return self.parts in ((EMBEDDING,), (HEAD,))


class _Run(NamedTuple):
    """Neighbouring rows of one part."""

    part: int
    first: int
    length: int


def assemblies(architecture: Architecture, layout: ModelLayout) -> dict[str, Assembly]:
    """Each tensor that `layout` can have for this architecture, by its name there, layer by layer."""
    found = []
    for stored in stored_templates(architecture, layout):
        template = assembly_template(architecture, stored)
        stacked = _is_stacked(stored)
        for numbers in architecture.numbers(stored.parts[0]):
            if stacked and numbers["expert"] > 0:
                continue
            experts = range(architecture.experts) if stacked else [numbers.get("expert")]
            parts = tuple(
                part.format(layer=numbers["layer"], expert=expert)
                for expert in experts
                for part in stored.parts
            )
            position = _position(stored.parts[0], numbers["layer"], architecture.layers)
            found.append((position, stored.name.format(**numbers), template._replace(parts=parts)))
    found.sort(key=lambda item: item[0])
    return {name: assembly for _, name, assembly in found}


def _position(template: str, layer: int, layers: int) -> int:
    if template == EMBEDDING:
        return -1
    return layer if "{layer}" in template else layers


def stored_templates(architecture: Architecture, layout: ModelLayout) -> Iterator[Stored]:
    """The tensors of `layout` that this architecture can have, with `{layer}` and `{expert}` left open."""
    by_part: dict[str, list[Stored]] = {}
    for stored in layout.tensors:
        for leaf in ("weight", "bias") if "{leaf}" in stored.name else ("",):
            parts = tuple(part.replace("{leaf}", leaf) for part in stored.parts)
            with_leaf = stored._replace(name=stored.name.replace("{leaf}", leaf), parts=parts)
            for part in parts:
                by_part.setdefault(part, []).append(with_leaf)

    for template in architecture.parameters:
        if template in by_part:
            yield from (stored for stored in by_part[template] if stored.parts[0] == template)
        elif name := stored_name(layout, template):
            yield Stored(name, (template,))


def stored_name(layout: ModelLayout, canonical: str) -> str | None:
    """What the prefixes of `layout` make of a canonical name. None if they have no place for it."""
    for old, new in layout.prefixes:
        if canonical.startswith(old):
            return new + canonical.removeprefix(old)
    return None


def assembly_template(architecture: Architecture, stored: Stored) -> Assembly:
    """The assembly that `stored` has in every layer, with the names of its parts left open."""
    parameters = [architecture.parameters[part] for part in stored.parts]
    runs = _runs(stored, parameters, architecture.heads)
    columns = parameters[0].shape[1:]

    blocks = []
    row = 0
    for part, first, length in runs:
        box = ((row, row + length), *full_box(columns))
        blocks.append(Block(box, part, (first,) + (0,) * len(columns), tuple(range(len(box)))))
        row += length
    assembly = Assembly(
        shape=(row, *columns),
        parts=stored.parts,
        part_shapes=tuple(parameter.shape for parameter in parameters),
        blocks=tuple(blocks),
        split=_split(stored, parameters, architecture.heads),
        present=all(parameter.present for parameter in parameters),
    )
    if stored.transposed:
        assembly = _transposed(assembly)
    if _is_stacked(stored):
        assembly = _stacked(assembly, architecture.experts)
    return assembly


def _is_stacked(stored: Stored) -> bool:
    return "{expert}" in stored.parts[0] and "{expert}" not in stored.name


def _runs(stored: Stored, parameters: Sequence[ParameterSpec], heads: Heads) -> Iterator[_Run]:
    """The rows of the parts, in the order in which `stored` holds them."""
    groups = heads.keys if stored.by_group else 1
    if heads.queries % groups:
        raise MismatchError(f"{heads.queries} query heads do not divide into {groups} groups")
    for group in range(groups):
        for part, parameter in enumerate(parameters):
            length = parameter.shape[0] // groups
            run = _Run(part, group * length, length)
            if stored.rope_pairs and parameter.rotated:
                yield from _paired(run, heads.size)
            else:
                yield run


def _paired(run: _Run, head_size: int) -> Iterator[_Run]:
    """The rows of whole heads, with each row of a head's first half followed by that of its second."""
    if head_size % 2:
        raise MismatchError(f"RoPE rotates pairs of rows, and the config gives a head {head_size} of them")
    half = head_size // 2
    for head in range(run.first, run.first + run.length, head_size):
        for row in range(head, head + half):
            yield _Run(run.part, row, 1)
            yield _Run(run.part, row + half, 1)


def _split(stored: Stored, parameters: Sequence[ParameterSpec], heads: Heads) -> Split | None:
    """The rule that gives a rank the same elements of a fused tensor as it would get of the parts."""
    splits = [parameter.split for parameter in parameters if parameter.split]
    if not splits:
        return None
    if len(parameters) == 1:
        return splits[0]
    rows = [parameter.shape[0] for parameter in parameters]
    if stored.by_group:
        return Split("tp", 0, unit=sum(rows) // heads.keys)
    if splits[0].unit is None:
        return Split("tp", 0, rows)
    return Split("tp", 0, rows, unit=splits[0].unit, repeat=[bool(split.repeat) for split in splits])


def _transposed(matrix: Assembly) -> Assembly:
    blocks = tuple(block._replace(box=block.box[::-1], dims=(1, 0)) for block in matrix.blocks)
    split = matrix.split and replace(matrix.split, dim=1 - matrix.split.dim)
    return matrix._replace(shape=matrix.shape[::-1], blocks=blocks, split=split)


def _stacked(one: Assembly, experts: int) -> Assembly:
    """`one` for each expert, along a new first dimension."""
    blocks = []
    for expert in range(experts):
        for block in one.blocks:
            box = ((expert, expert + 1), *block.box)
            dims = tuple(None if dim is None else dim + 1 for dim in block.dims)
            blocks.append(Block(box, expert * len(one.parts) + block.part, block.origin, dims))
    return one._replace(
        shape=(experts, *one.shape),
        part_shapes=one.part_shapes * experts,
        blocks=tuple(blocks),
        split=one.split and replace(one.split, dim=one.split.dim + 1),
    )
