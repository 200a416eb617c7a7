"""The rows of the embedding and the head, which nanotron pads to suit tp."""

from collections.abc import Iterator
from typing import NamedTuple

from shardfmt.errors import UsageError
from shardfmt.integers import round_up
from shardfmt.interop.nanotron.contents import NanotronContents
from shardfmt.interop.nanotron.model import EMBEDDING, VOCABULARY


class Vocabulary(NamedTuple):
    """All numbers are 0 for a model whose vocabulary is not known."""

    tokens: int = 0
    """The size that the run's config is to state."""
    rows: int = 0
    """What nanotron pads that to."""
    stored: int = 0
    """The rows of the source."""
    kept: int = 0
    """How many of those are carried over. Any further rows are zero."""

    def notices(self, tp: int) -> Iterator[str]:
        if self.kept < self.stored:
            yield f"the vocabulary's last {self.stored - self.kept} rows are dropped, leaving {self.kept}"
        if self.rows > self.kept:
            yield (
                f"the vocabulary grows from {self.kept} to {self.rows} rows, as nanotron pads it at tp={tp}; "
                "the new rows and their optimizer state are zero"
            )


def resize_vocabulary(contents: NanotronContents, tp: int, asked: int | None) -> Vocabulary:
    """The vocabulary at a new tp, with `asked` tokens if that is given."""
    weights, config = contents.weights, contents.run_config
    first_dims = {weights[name].shape[:1] for name in VOCABULARY if name in weights}
    if EMBEDDING not in weights or len(first_dims) > 1 or first_dims & {(), (0,)}:
        if asked is not None:
            raise UsageError(f"the vocabulary cannot be resized: its size is not that of {EMBEDDING} alone")
        return Vocabulary()

    stored = weights[EMBEDDING].shape[0]
    multiple = config.vocabulary_multiple(tp)
    if asked is not None:
        return Vocabulary(asked, round_up(asked, multiple), stored, min(asked, stored))
    # Old padding has been trained like any other row, so as much of it stays as there is room for.
    tokens = config.unpadded_vocabulary(stored)
    rows = round_up(tokens, multiple)
    return Vocabulary(tokens, rows, stored, min(rows, stored))
