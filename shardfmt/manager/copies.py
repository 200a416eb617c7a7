"""A checkpoint as one file, streamed from its committed shards."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from shardfmt.engine.budget import make_budget
from shardfmt.engine.files import read_manifest
from shardfmt.engine.job import Job
from shardfmt.engine.meter import Meter
from shardfmt.engine.source import Source
from shardfmt.engine.team import Seat, Team
from shardfmt.errors import CheckpointError, ExistsError, UsageError, warn
from shardfmt.format.strict_json import brief
from shardfmt.manager.arguments import optional_count
from shardfmt.storage import Store, open_store

Fields = Mapping[str, object]


@dataclass
class Copies:
    template: str | os.PathLike[str] | None
    every: int | None
    optimizer: bool
    overwrite: bool

    def __post_init__(self) -> None:
        self.every = optional_count(self.every, "copy_every")
        if not isinstance(self.template, str | os.PathLike | None) or (self.every and not self.template):
            raise UsageError(f"copy_to is a template such as 'step{{step}}.pt', not {brief(self.template)}")
        self._made: tuple[str, str] | None = None

    def due(self, step: int, final: bool) -> bool:
        return bool(self.template) and (final or (self.every is not None and step % self.every == 0))

    def foresee(self, step: int, fields: Fields) -> None:
        """Tell of a template that cannot be filled at the first save, and not at the end of training."""
        try:
            if self.template:
                self._destination(step, fields)
        except UsageError as error:
            warn(str(error))

    def write(self, team: Team, checkpoint: Store, step: int, fields: Fields, *, again: bool = False) -> None:
        """Rank 0 writes, and all wait. `again` says that an earlier life of the job may have done so."""

        def on_rank_0(_: object) -> None:
            try:
                self._write(team, checkpoint, self._destination(step, fields))
            except CheckpointError as error:
                if not (again and isinstance(error, ExistsError)):
                    raise type(error)(f"step {step} is saved, but its copy is not: {error}") from error
                warn(f"step {step} was saved before, and the file for its copy is left as it is: {error}")

        team.agree(None, on_rank_0)

    def _destination(self, step: int, fields: Fields) -> Store:
        template = os.fspath(self.template or "")
        try:
            return open_store(template.format_map({**fields, "step": step}))
        except KeyError as error:
            raise UsageError(f"copy_to is {template!r}, so each save needs {error} in fields=") from None
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise UsageError(f"copy_to is {template!r}, which cannot be filled in: {error}") from None

    def _write(self, team: Team, checkpoint: Store, destination: Store) -> None:
        from shardfmt.interop.single_file import write_single_file

        source = Source(checkpoint, read_manifest(checkpoint))
        copy = (source.catalogue.save_id, destination.url())
        if copy == self._made:
            return
        format = "safetensors" if destination.url().lower().endswith(".safetensors") else "torch"
        with ExitStack() as cleanup, Team(Seat(), "copy") as alone:
            job = Job(alone, make_budget(remote=destination.remote), Meter(None, team.beat), cleanup)
            options = {"optimizer": self.optimizer, "overwrite": self.overwrite, "extras": True}
            write_single_file(job, source, destination, format, dtype=None, **options)
        self._made = copy
