"""A checkpoint as one file, streamed from its committed shards."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from shardfmt.distributed.team import RankContext, Team
from shardfmt.engine.budget import make_budget
from shardfmt.engine.offline.job import Job
from shardfmt.engine.progress import Meter
from shardfmt.engine.read.headers import read_manifest
from shardfmt.engine.read.source import Source
from shardfmt.errors import CheckpointError, ExistsError, UsageError, warn
from shardfmt.format.strict_json import short_repr
from shardfmt.manager.arguments import optional_count
from shardfmt.storage import Store, open_store

Fields = Mapping[str, object]


@dataclass
class Copies:
    """A manager's single-file copies: which steps get one, and where it goes."""

    template: str | os.PathLike[str] | None
    every: int | None
    optimizer: bool
    overwrite: bool

    def __post_init__(self) -> None:
        self.every = optional_count(self.every, "copy_every")
        if not isinstance(self.template, str | os.PathLike | None) or (self.every and not self.template):
            raise UsageError(
                f"copy_to is a template such as 'step{{step}}.pt', not {short_repr(self.template)}"
            )
        self._made: tuple[str, str] | None = None
        """The save and the destination of the last copy, which `finish` does not write again."""

    def due(self, step: int, final: bool) -> bool:
        """Whether this step is copied. The `final` one always is."""
        if not self.template:
            return False
        return final or (self.every is not None and step % self.every == 0)

    def check_template(self, step: int, fields: Fields) -> None:
        """Warn of a template that cannot be filled at the first save, and not at the end of training."""
        try:
            if self.template:
                self._destination(step, fields)
        except UsageError as error:
            warn(str(error))

    def write(self, team: Team, checkpoint: Store, step: int, fields: Fields, *, again: bool = False) -> None:
        """Rank 0 writes, and all wait. `again` says that an earlier life of the job may have done so."""

        def on_rank_0() -> None:
            try:
                self._write(team, checkpoint, self._destination(step, fields))
            except CheckpointError as error:
                if not (again and isinstance(error, ExistsError)):
                    raise type(error)(f"step {step} is saved, but its copy is not: {error}") from error
                warn(f"step {step} was saved before, and the file for its copy is left as it is: {error}")

        team.on_leader(on_rank_0)

    def _destination(self, step: int, fields: Fields) -> Store:
        template = os.fspath(self.template or "")
        try:
            return open_store(template.format_map({**fields, "step": step}))
        except KeyError as error:
            raise UsageError(f"copy_to is {template!r}, so each save needs {error} in fields=") from None
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise UsageError(f"copy_to is {template!r}, which cannot be filled in: {error}") from None

    def _write(self, team: Team, checkpoint: Store, destination: Store) -> None:
        from shardfmt.interop.destination import check_outside
        from shardfmt.interop.single_file.write import write_single_file

        source = Source(checkpoint, read_manifest(checkpoint))
        check_outside(source, destination)
        copy = (source.catalogue.save_id, destination.url())
        if copy == self._made:
            return
        format = "safetensors" if destination.url().lower().endswith(".safetensors") else "torch"
        with ExitStack() as cleanup, Team(RankContext(), "copy") as alone:
            job = Job(alone, make_budget(remote=destination.remote), Meter(None, team.heartbeat), cleanup)
            options = {"optimizer": self.optimizer, "overwrite": self.overwrite, "extras": True}
            write_single_file(job, source, destination, format, dtype=None, **options)
        self._made = copy
