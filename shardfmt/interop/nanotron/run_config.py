"""`config.yaml`: read for a few settings, and edited in place so that all else stays as it was typed."""

import math
import re

import yaml

from shardfmt.engine.read.source import Source
from shardfmt.errors import DamagedError
from shardfmt.format.lenient_text import read_typed_text
from shardfmt.format.strict_json import reading_file
from shardfmt.integers import round_up
from shardfmt.interop.nanotron.paths import RUN_CONFIG, Topology

MAX_CONFIG_BYTES = 1 << 20  # a data mix of a thousand folders takes a fifth of this, and YAML parses slowly

VOCAB_SIZE = "model.model_config.vocab_size"

_NUMBER = re.compile(r"[0-9][0-9_]{0,17}")
_MICRO_BATCH = "tokens.micro_batch_size"
_ACCUMULATION = "tokens.batch_accumulation_per_replica"


class RunConfig:
    """The text of a `config.yaml`, with the edits that are to be made to it.

    The text is only parsed into nodes. No object is built from it, whatever tags it has. A setting is named
    by its keys with dots between them.

    Attributes:
        notices: What the user should know of the edits.
    """

    def __init__(self, data: bytes) -> None:
        self._text = read_typed_text(data)
        self._edits: dict[tuple[int, int], str] = {}
        self.notices: list[str] = []
        try:
            self._root = yaml.compose(self._text, yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise DamagedError(f"it is not valid YAML ({error})") from None

    def number(self, path: str) -> int | None:
        """The value of a setting, if that is a plain whole number."""
        return _as_number(_find(self._root, path))

    def uses_mup(self) -> bool:
        node = _find(self._root, "model.init_method.use_mup")
        return isinstance(node, yaml.ScalarNode) and node.value.lower() in ("true", "yes", "on")

    def vocabulary_multiple(self, tp: int) -> int:
        """What nanotron pads the vocabulary to a multiple of, at this tp."""
        return tp * (self.number("model.make_vocab_size_divisible_by") or 1)

    def unpadded_vocabulary(self, rows: int) -> int:
        """The stated size of the vocabulary, if nanotron pads that to `rows`. Otherwise all rows count."""
        multiple = self.vocabulary_multiple(self.number("parallelism.tp") or 1)
        for stated in (self._dataset_vocabulary(), self.number(VOCAB_SIZE)):
            if stated and round_up(stated, multiple) == rows:
                return stated
        return rows

    def _dataset_vocabulary(self) -> int | None:
        """The `vocab_size` of a Nanoset. nanotron saves that as it was given, and the model's once padded."""
        stages = _find(self._root, "data_stages")
        if not isinstance(stages, yaml.SequenceNode):
            return None
        sizes = (_as_number(_find(stage, "data.dataset.vocab_size")) for stage in stages.value)
        return next((size for size in sizes if size), None)

    def set(self, path: str, number: int) -> None:
        """Change a number, or leave a notice if that cannot be done in place."""
        if self.number(path) == number or not self._text:
            return
        node = _find(self._root, path)
        if node is not None and _as_number(node) is not None:
            start, stop = node.start_mark.index, node.end_mark.index
            if "&" not in self._text[start:stop]:  # a number with an anchor may stand for other settings too
                self._edits[start, stop] = str(number)
                return
        self.notices.append(f"{RUN_CONFIG} has no plain number at {path}; set that to {number} yourself")

    def resize(self, sizes: Topology) -> None:
        """Set the parallel sizes, and keep the global batch as it was."""
        self._keep_global_batch(sizes)
        for axis in ("pp", "dp", "tp"):
            self.set(f"parallelism.{axis}", getattr(sizes, axis))

    def _keep_global_batch(self, sizes: Topology) -> None:
        dp, micro, steps = map(self.number, ("parallelism.dp", _MICRO_BATCH, _ACCUMULATION))
        if not (dp and micro and steps):
            return
        batch = dp * micro * steps
        if batch % sizes.dp:
            self.notices.append(
                f"the global batch of {batch} samples does not divide by dp={sizes.dp}, so {RUN_CONFIG} now "
                f"gives one of {sizes.dp * micro * steps}; choose {_MICRO_BATCH} and {_ACCUMULATION} anew"
            )
        elif dp != sizes.dp:
            micro, steps = _divide_batch(batch // sizes.dp, micro, steps)
            self.set(_MICRO_BATCH, micro)
            self.set(_ACCUMULATION, steps)
            self.notices.append(
                f"to keep the global batch of {batch} samples, {RUN_CONFIG} now has micro_batch_size "
                f"{micro} and batch_accumulation_per_replica {steps}; check that this fits in memory"
            )
        if steps < sizes.pp - 1:
            self.notices.append(
                f"the 1f1b engine needs {_ACCUMULATION} to be {sizes.pp - 1} or more at pp={sizes.pp}"
            )

    def encode(self) -> bytes:
        """The text with the edits made."""
        text = self._text
        for (start, stop), number in sorted(self._edits.items(), reverse=True):
            text = text[:start] + number + text[stop:]
        return text.encode()


def read_run_config(source: Source) -> RunConfig:
    """The attached `config.yaml`. Where there is none, an empty one stands in."""
    blob = source.catalogue.attachments.get(RUN_CONFIG)
    if blob is None:
        return RunConfig(b"")
    if source.blob_size(blob) > MAX_CONFIG_BYTES:
        raise DamagedError(
            f"{RUN_CONFIG} of {source.store.url()} is over its limit of {MAX_CONFIG_BYTES} bytes"
        )
    data = source.blob(blob)
    with reading_file(source.store.url(RUN_CONFIG)):
        return RunConfig(data)


def _find(node: yaml.Node | None, path: str) -> yaml.Node | None:
    for key in path.split("."):
        if not isinstance(node, yaml.MappingNode):
            return None
        # Of a key that is given twice, the last counts.
        node = next((value for name, value in reversed(node.value) if name.value == key), None)
    return node


def _as_number(node: yaml.Node | None) -> int | None:
    if isinstance(node, yaml.ScalarNode) and _NUMBER.fullmatch(node.value):
        return int(node.value.replace("_", ""))
    return None


def _divide_batch(samples: int, micro: int, steps: int) -> tuple[int, int]:
    """The micro batch and the steps for one replica's `samples`. The steps stay, if they divide them."""
    if samples % steps == 0:
        return samples // steps, steps
    micro = math.gcd(samples, micro)
    return micro, samples // micro
