"""`config.yaml`: read for a few numbers, and edited in place so that all else stays as it was typed."""

import math
import re

import yaml

from shardfmt.errors import DamagedError
from shardfmt.format.typed import read_typed_text
from shardfmt.interop.nanotron.paths import RUN_CONFIG, Topology

MAX_CONFIG_BYTES = 1 << 20  # a data mix of a thousand folders takes a fifth of this, and YAML parses slowly

_NUMBER = re.compile(r"[0-9][0-9_]{0,17}")
_MICRO_BATCH, _ACCUMULATION = "tokens.micro_batch_size", "tokens.batch_accumulation_per_replica"


class RunConfig:
    """The text is only parsed into nodes. No object is built from it, whatever tags it has."""

    def __init__(self, data: bytes) -> None:
        self._text = read_typed_text(data)
        self._edits: dict[tuple[int, int], str] = {}
        self.notices: list[str] = []
        try:
            self._root = yaml.compose(self._text, yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise DamagedError(f"it is not valid YAML ({error})") from None

    def _find(self, path: str) -> yaml.ScalarNode | None:
        node = self._root
        for key in path.split("."):
            items = node.value if isinstance(node, yaml.MappingNode) else ()
            node = next((value for name, value in reversed(items) if name.value == key), None)
        return node if isinstance(node, yaml.ScalarNode) and _NUMBER.fullmatch(node.value) else None

    def number(self, path: str) -> int | None:
        node = self._find(path)
        return None if node is None else int(node.value.replace("_", ""))

    def set(self, path: str, number: int) -> None:
        if self.number(path) == number or not self._text:
            return
        node = self._find(path)
        span = None if node is None else (node.start_mark.index, node.end_mark.index)
        # A number with an anchor may stand for other settings too.
        if span is None or "&" in self._text[slice(*span)]:
            self.notices.append(f"{RUN_CONFIG} has no plain number at {path}; set that to {number} yourself")
        else:
            self._edits[span] = str(number)

    def resize(self, sizes: Topology) -> None:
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
            micro, steps = _divided(batch // sizes.dp, micro, steps)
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
        text = self._text
        for (start, stop), number in sorted(self._edits.items(), reverse=True):
            text = text[:start] + number + text[stop:]
        return text.encode()


def _divided(samples: int, micro: int, steps: int) -> tuple[int, int]:
    """The micro batch and the steps for one replica's `samples`. The steps stay, if they divide them."""
    micro = math.gcd(samples, micro) if samples % steps else samples // steps
    return micro, samples // micro
