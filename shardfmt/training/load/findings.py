"""What a load finds out about the fit of a state, on one rank or on all, and the report made of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from shardfmt.errors import list_some


@dataclass(frozen=True)
class LoadReport:
    """What a load did other than fill a tensor or value from its own name. The lists cover all ranks.

    Example:
        >>> _ = sf.save({"weight": torch.ones(2), "step": 7}, "step-7")
        >>> report = sf.load({"weight": torch.zeros(2), "bias": torch.zeros(2)}, "step-7", allow_missing=True)
        >>> report.missing, report.skipped
        (['bias'], ['step'])
    """

    path: str
    skipped: list[str]
    """The checkpoint's top-level keys that the state leaves out."""
    filtered: list[str]
    """What `only` or `exclude` left as it was."""
    missing: list[str]
    """What the checkpoint lacks, and was left as it was."""
    unused: list[str]
    """What the checkpoint has and the state does not."""
    frozen: list[str]
    """Parameters that the save left out on purpose."""
    cast: list[str]
    """Tensors that were converted to another dtype."""
    renamed: dict[str, str]
    """From the saved name to the state's."""
    defaults: list[str]
    """Settings and fields that keep their current value, and masters that were made from the weights."""
    kept: list[str]
    """Per-rank state that was not restored, because the mesh has changed."""
    bytes_read: int
    """By this rank."""
    seconds: dict[str, float]
    """By phase: open, plan, read, apply."""
    dropped: Sequence[str] = ()
    """Items of live dicts and lists that were not saved, and are gone now."""
    resized: Sequence[str] = ()
    """Tensors of which `common_rows` loaded only the rows that both sides have."""
    notices: Sequence[str] = ()
    """Anything else to know, as sentences: a list that was reordered, or a type that was not restored."""


@dataclass
class Findings:
    """The lists of a `LoadReport`, and what stands in the way of the load. Ranks send these to each other."""

    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    filtered: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """Those that are no error."""
    frozen: list[str] = field(default_factory=list)
    cast: list[str] = field(default_factory=list)
    defaults: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    resized: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def report(
        self,
        path: str,
        skipped: list[str],
        renamed: dict[str, str],
        bytes_read: int,
        seconds: dict[str, float],
    ) -> LoadReport:
        lists = {kind: items for kind, items in vars(self).items() if kind not in ("problems", "warnings")}
        return LoadReport(path, skipped, renamed=renamed, bytes_read=bytes_read, seconds=seconds, **lists)


def merge_findings(all_findings: Iterable[Findings]) -> Findings:
    """The union of each list, in order."""
    merged: dict[str, dict[str, None]] = {each.name: {} for each in dataclasses.fields(Findings)}
    for findings in all_findings:
        for kind, items in vars(findings).items():
            merged[kind].update(dict.fromkeys(items))
    return Findings(**{kind: list(items) for kind, items in merged.items()})


def missing_problem(names: list[str]) -> str:
    return (
        f"the checkpoint lacks {list_some(names, 200)}; pass allow_missing=True to keep their current values"
    )


def unused_problem(names: list[str]) -> str:
    return (
        f"unexpected keys in the checkpoint: the state has no place for {list_some(names, 200)}; pass "
        "allow_unused=True to ignore them"
    )
