"""The rule that splits a tensor over tp, going by its name and the model's `config.json`."""

import re

from shardfmt.engine.read.source import Source
from shardfmt.errors import DamagedError, MismatchError
from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.lenient_text import read_typed_json
from shardfmt.format.strict_json import reading_file
from shardfmt.interop.families.architecture import Architecture
from shardfmt.interop.families.assembly import Assembly, assembly_template, stored_templates
from shardfmt.interop.families.config import CONFIG, config_location
from shardfmt.interop.families.table import family_of
from shardfmt.layout import Split

_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


class FamilySplits:
    """The split rules of one architecture, in each of transformers' layouts for it.

    Names are matched by their ends, so it does not matter what a trainer has wrapped the model in.
    """

    def __init__(self, architecture: Architecture) -> None:
        self._heads = architecture.heads
        self._by_ending: dict[str, Assembly] = {}
        for layout in architecture.family.layouts:
            for stored in stored_templates(architecture, layout):
                # A model without a head lacks the first key.
                ending = stored.name.format(layer="#", expert="#").removeprefix("model.")
                self._by_ending[ending] = assembly_template(architecture, stored)

    def rules(self, tensor: TensorInfo) -> tuple[Split, ...]:
        """The rules for `tensor`. Norms, routers and unknown names get none."""
        assembly = self._find(tensor.name)
        if assembly is None or assembly.split is None:
            return ()
        self._check_shape(tensor, assembly, assembly.split)
        return (assembly.split,)

    def is_replicated(self, name: str) -> bool:
        """Whether the family is known to keep all of this tensor on every rank."""
        assembly = self._find(name)
        return assembly is not None and assembly.split is None

    def _find(self, name: str) -> Assembly | None:
        # PEFT keeps the layer that it adapts as `base_layer`.
        keys = _NUMBER.sub("#", name.replace("/", ".")).replace(".base_layer.", ".").split(".")
        for start in range(len(keys)):
            assembly = self._by_ending.get(".".join(keys[start:]))
            if assembly is not None:
                return assembly
        return None

    def _check_shape(self, tensor: TensorInfo, assembly: Assembly, split: Split) -> None:
        """A rule that knows of heads or fused parts is right only for the size that the config gives."""
        size = assembly.shape[split.dim]
        is_plain = split.unit is None and split.chunks is None
        if is_plain or tensor.shape[split.dim : split.dim + 1] == (size,):
            return
        expected = f"the shape {assembly.shape}"
        if split.unit is not None:
            expected = f"{size // self._heads.size} heads of {self._heads.size}"
        raise MismatchError(
            f"{tensor.name} has the shape {tensor.shape}, and {CONFIG} gives it {expected}; mend the config, "
            "or give the rule in a plan file"
        )


def family_splits(source: Source) -> FamilySplits | None:
    """The split rules of the attached `config.json`, if its model is of a known family and unquantized."""
    blob = source.catalogue.attachments.get(CONFIG)
    if blob is None:
        return None
    data = source.blob(blob)
    try:
        config = read_typed_json(data)
    except DamagedError:
        return None  # a trainer may attach any file under this name
    if not isinstance(config, dict) or config.get("quantization_config"):
        return None
    family = family_of(config)
    if family is None:
        return None
    with reading_file(config_location(source)):
        return FamilySplits(Architecture(family, config))
