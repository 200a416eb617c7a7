"""Gives the tensors of a model in another layout, as views."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from shardfmt.errors import MismatchError, list_some
from shardfmt.format.catalogue import TensorInfo
from shardfmt.interop.families.architecture import Architecture
from shardfmt.interop.families.assembly import Assembly, assemblies, stored_name
from shardfmt.interop.families.layouts import EMBEDDING, HEAD, ModelLayout
from shardfmt.interop.families.view import Block, make_view
from shardfmt.layout import Shape


class StoredModel:
    """A model's tensors, together with the architecture and the layout that explain them.

    The tensors may be those of the weights, or anything else that has the weights' names and shapes, such
    as one of Adam's moments. Some may be absent, and others may be no part of the model.
    """

    def __init__(
        self, architecture: Architecture, layout: ModelLayout, tensors: Mapping[str, TensorInfo]
    ) -> None:
        self.architecture = architecture
        self.layout = layout
        self.tensors = tensors
        self.assemblies = assemblies(architecture, layout)

    @cached_property
    def other_parts(self) -> dict[str, str]:
        """For each tensor of a composite model's other parts, such as a vision tower: its canonical name."""
        found = {}
        for canonical in self.architecture.family.other_parts:
            prefix = stored_name(self.layout, canonical)
            for key in self.tensors:
                if prefix is not None and key.startswith(prefix):
                    found[key] = canonical + key.removeprefix(prefix)
        return found

    def unexplained(self) -> list[str]:
        """The tensors that are no part of this model."""
        return [key for key in self.tensors if key not in self.assemblies and key not in self.other_parts]

    def problems(self, needs_head: bool = True) -> Iterator[str]:
        """How the tensors fall short of what the config calls for."""
        missing = []
        found_parts = {part for key in self._fitting for part in self.assemblies[key].parts}
        for key, assembly in self.assemblies.items():
            tensor = self.tensors.get(key)
            is_head = assembly.parts == (HEAD,)
            if tensor is None:
                is_needed = assembly.present and (needs_head or not is_head)
                if is_needed and not found_parts.issuperset(assembly.parts):
                    missing.append(key)
            elif not self._fits(tensor, assembly):
                yield f"{key} has the shape {tensor.shape}, not {assembly.shape}"
            elif not assembly.present and not is_head:
                yield f"{key} is there, and the config switches it off"
        for canonical in self.architecture.family.other_parts:
            if not any(name.startswith(canonical) for name in self.other_parts.values()):
                missing.append(f"{stored_name(self.layout, canonical)}*")
        if missing:
            yield f"missing: {list_some(missing)}"

    def in_layout(self, layout: ModelLayout) -> "ConvertedTensors":
        """All tensors of `layout` that can be made from those that are here."""
        converted = ConvertedTensors()
        same = {self.assemblies[key].parts: key for key in self._fitting}
        for key, assembly in assemblies(self.architecture, layout).items():
            if not all(part in self._origins for part in assembly.parts):
                continue
            twin = same.get(assembly.parts)
            if twin is not None and self._is_same(twin, assembly):
                tensor = self.tensors[twin]
            else:
                tensor = self._assemble(key, assembly)
            converted.add(key, tensor, assembly.parts, [self._origins[part] for part in assembly.parts])
        for old_key, canonical in self.other_parts.items():
            if (new_key := stored_name(layout, canonical)) is not None:
                converted.add(new_key, self.tensors[old_key], (canonical,), [old_key])
        return converted

    def _fits(self, tensor: TensorInfo, assembly: Assembly) -> bool:
        if self.layout.padded_vocabulary and assembly.is_vocabulary:
            return tensor.shape[1:] == assembly.shape[1:] and tensor.shape[0] >= assembly.shape[0]
        return tensor.shape == assembly.shape

    @cached_property
    def _fitting(self) -> list[str]:
        return [
            key
            for key, assembly in self.assemblies.items()
            if key in self.tensors and self._fits(self.tensors[key], assembly)
        ]

    @cached_property
    def _origins(self) -> dict[str, str]:
        """For each canonical parameter that is here, the tensor that holds it."""
        return {part: key for key in self._fitting for part in self.assemblies[key].parts}

    def _is_same(self, key: str, wanted: Assembly) -> bool:
        return self.tensors[key].shape == wanted.shape and self.assemblies[key].blocks == wanted.blocks

    @cached_property
    def _canonical(self) -> dict[str, TensorInfo]:
        """The canonical parameters. The views of a tied tensor get one name, which is what ties them."""
        parameters = {}
        inverses: dict[int, dict[int, list[Block]]] = {}  # all layers share one tuple of blocks
        for key in self._fitting:
            tensor, assembly = self.tensors[key], self.assemblies[key]
            if assembly.is_plain and tensor.shape == assembly.shape:
                parameters[assembly.parts[0]] = tensor
                continue
            if id(assembly.blocks) not in inverses:
                inverses[id(assembly.blocks)] = _inverted(assembly.blocks)
            for index, blocks in inverses[id(assembly.blocks)].items():
                shape: Shape = assembly.part_shapes[index]
                view = make_view(f"{tensor.name}, part {index}", shape, [tensor], blocks)
                parameters[assembly.parts[index]] = view
        return parameters

    def _assemble(self, key: str, assembly: Assembly) -> TensorInfo:
        parts = [self._canonical[part] for part in assembly.parts]
        if assembly.is_plain:
            return parts[0]
        if len({part.dtype for part in parts}) > 1:
            dtypes = list_some(dict.fromkeys(part.dtype for part in parts))
            raise MismatchError(
                f"{key} would be fused from tensors of several dtypes ({dtypes}): "
                f"{list_some(assembly.parts, 3)}. Export the checkpoint with one dtype first"
            )
        return make_view(key, assembly.shape, parts, assembly.blocks)


class ConvertedTensors:
    """The result of a conversion. Keys whose tensors have the same `name` are tied.

    Attributes:
        tensors: By their keys in the new layout.
        parts: For each of those keys, the canonical parameters that it holds.
        origins: For each of those keys, the keys of the old layout that its elements come from.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self.parts: dict[str, tuple[str, ...]] = {}
        self.origins: dict[str, list[str]] = {}

    def add(self, key: str, tensor: TensorInfo, parts: tuple[str, ...], origins: Sequence[str]) -> None:
        self.tensors[key] = tensor
        self.parts[key] = parts
        self.origins[key] = list(dict.fromkeys(origins))

    def is_vocabulary(self, key: str) -> bool:
        """Whether a tensor is the embedding or the head."""
        return self.parts[key] in ((EMBEDDING,), (HEAD,))

    def used(self) -> set[str]:
        """The keys of the old layout that have gone into the result."""
        return {key for keys in self.origins.values() for key in keys}


def _inverted(blocks: Sequence[Block]) -> dict[int, list[Block]]:
    """For each part of an assembly, the blocks that take it out of the assembled tensor."""
    by_part: defaultdict[int, list[Block]] = defaultdict(list)
    for block in blocks:
        by_part[block.part].append(block.inverted())
    return {part: sorted(found, key=lambda block: block.box) for part, found in by_part.items()}


def best_fit(architecture: Architecture, tensors: Mapping[str, TensorInfo]) -> StoredModel:
    """`tensors` in whichever of transformers' layouts for the family explains the most of them."""
    candidates = (StoredModel(architecture, layout, tensors) for layout in architecture.family.layouts)
    return min(candidates, key=lambda model: len(model.unexplained()))
