"""The names of the files in a nanotron checkpoint, and the names that their contents get in a catalogue."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from shardfmt.errors import DamagedError, UsageError, list_some
from shardfmt.format.names import check_path, join_name
from shardfmt.format.optimizers import GROUPS, STATE
from shardfmt.format.strict_json import short_repr
from shardfmt.layout import Axes, Mesh
from shardfmt.layout.mesh import describe_axes
from shardfmt.storage import Store

FORMAT = "nanotron"

METADATA = "checkpoint_metadata.json"
MODEL_CONFIG = "model_config.json"
RUN_CONFIG = "config.yaml"
MODEL = "model"
OPTIMIZER = "optimizer"
SCHEDULER_FOLDER = "lr_scheduler"
RANDOM = "random"
OPTIMIZER_CONFIG = f"{OPTIMIZER}/optimizer_config.json"
SINGLE_SCHEDULER = f"{SCHEDULER_FOLDER}/lr_scheduler.pt"
WEIGHT_KEY = "data"

GROUPS_VALUE = f"{OPTIMIZER}/{GROUPS}"
SCHEDULER_VALUE = "scheduler"
PROGRESS_VALUE = "progress"
DIALECT_VALUE = "nanotron"

_N = "([0-9]{1,7})"
_RANKS = rf"_pp-rank-{_N}-of-{_N}_tp-rank-{_N}-of-{_N}(?:_exp-rank-{_N}-of-{_N})?\.safetensors"
_WEIGHT_FORMS = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"model_(\w+){_RANKS}",
        rf"model_model_(\w+)\.safetensors{_RANKS}",  # a slip of March and April 2024
        r"model_(\w+)\.safetensors",
        r"(\w+)",  # a side branch of version 1.3
    )
]
_RANK_ON_AXIS = re.compile(rf"_(pp|dp|tp|exp)-{_N}-of-")
_WORD = re.compile(r"\w{1,160}", re.ASCII)  # leaves room for the ranks in a file name of 255 bytes


class Rank(NamedTuple):
    """A process's index on each axis."""

    pp: int = 0
    dp: int = 0
    tp: int = 0
    expert: int = 0


class Topology(NamedTuple):
    """The parallel sizes of a run."""

    pp: int
    dp: int
    tp: int
    expert: int = 1

    @property
    def axes(self) -> Axes:
        experts = (("ep", self.expert),) if self.expert > 1 else ()
        return (*experts, ("pp", self.pp), ("dp", self.dp), ("tp", self.tp))

    def checked(self) -> "Topology":
        """Refuses more ranks than a mesh may have, before anything counts through them."""
        Mesh(**dict(self.axes))
        return self

    def __str__(self) -> str:
        return describe_axes(self.axes)

    def number(self, rank: Rank) -> int:
        """The global rank, counted in row-major order over `axes`."""
        return ((rank.expert * self.pp + rank.pp) * self.dp + rank.dp) * self.tp + rank.tp

    def writers(self, *, zero: bool) -> Iterator[Rank]:
        """The ranks that save optimizer files, stage by stage. Without ZeRO, one data replica does."""
        for pp in range(self.pp):
            for dp in range(self.dp if zero else 1):
                for tp in range(self.tp):
                    yield from (Rank(pp, dp, tp, expert) for expert in range(self.expert))


class WeightFile(NamedTuple):
    """What the path of a weight file says. A replicated tensor's says nothing of ranks."""

    path: str
    parameter: str
    rank: Rank | None = None
    sizes: Topology | None = None


def parse_weight_path(path: str) -> WeightFile | None:
    """What a path below `model/` says, or None if nanotron would not have written it."""
    _, *folders, name = path.split("/")
    match = next(filter(None, (form.fullmatch(name) for form in _WEIGHT_FORMS)), None)
    if match is None or not all(map(_WORD.fullmatch, folders)):
        return None
    leaf, *numbers = match.groups()
    parameter = ".".join([*folders, leaf])
    if not numbers:
        return WeightFile(path, parameter)
    pp, stages, tp, shards = map(int, numbers[:4])
    expert, experts = (0, 1) if numbers[4] is None else map(int, numbers[4:])
    if pp >= stages or tp >= shards or expert >= experts:
        return None
    return WeightFile(path, parameter, Rank(pp, 0, tp, expert), Topology(stages, 1, shards, experts))


def weight_path(parameter: str, rank: Rank | None, sizes: Topology) -> str:
    """Where a shard lies, or with no `rank` a replicated tensor."""
    *folders, leaf = parts = parameter.split(".")
    if not all(map(_WORD.fullmatch, parts)):
        raise UsageError(
            f"nanotron makes a path of each parameter's name, and {short_repr(parameter)} cannot be one: "
            "its parts must be short words of ASCII letters, digits and _"
        )
    ranks = ""
    if rank is not None:
        ranks = f"_pp-rank-{rank.pp}-of-{sizes.pp}_tp-rank-{rank.tp}-of-{sizes.tp}"
        if sizes.expert > 1:
            ranks += f"_exp-rank-{rank.expert}-of-{sizes.expert}"
    return check_path("/".join([MODEL, *folders, f"model_{leaf}{ranks}.safetensors"]))


def rank_path(folder: str, rank: Rank, sizes: Topology, *, zero: bool = False) -> str:
    """One rank's file in the optimizer's or the scheduler's folder."""
    replica = f"_dp-{rank.dp}-of-{sizes.dp}" if zero else ""
    ranks = f"pp-{rank.pp}-of-{sizes.pp}{replica}_tp-{rank.tp}-of-{sizes.tp}"
    return f"{folder}/{folder}_{ranks}_exp-{rank.expert}-of-{sizes.expert}.pt"


def name_other_ranks(first: str, second: str) -> bool:
    """Whether two names of the form that `rank_path` gives differ in the index on some axis."""
    ours, theirs = (dict(_RANK_ON_AXIS.findall(name)) for name in (first, second))
    return any(theirs.get(axis, index) != index for axis, index in ours.items())


def weight_name(parameter: str) -> str:
    return join_name(MODEL, parameter)


def state_name(parameter: str, key: str) -> str:
    return join_name(OPTIMIZER, STATE, parameter, key)


def files_in(store: Store, folder: str) -> dict[str, int]:
    """The size of each file below `folder`. Hidden ones come from file browsers and copying tools."""
    found = {f"{folder}/{path}": size for path, size in sorted(store.walk(folder).items())}
    return {path: size for path, size in found.items() if "/." not in path}


def check_files(store: Store, found: Collection[str], expected: Iterable[str]) -> None:
    """Refuse missing and stray files. nanotron keeps no list, so `expected` follows from its sizes."""
    wanted = dict.fromkeys(expected)
    if missing := [path for path in wanted if path not in found]:
        raise incomplete(store, missing)
    if stray := [path for path in found if path not in wanted]:
        raise mixed(store, stray)


def incomplete(store: Store, missing: Iterable[str]) -> DamagedError:
    """The error for a folder that lacks some files."""
    return DamagedError(
        f"{store.url()} is incomplete. It is missing {list_some(missing, 4)}. "
        "Restore that from a copy, or use another checkpoint."
    )


def mixed(store: Store, stray: Iterable[str]) -> DamagedError:
    """The error for a folder with files of another save in it."""
    return DamagedError(
        f"{store.url()} holds stray files, which do not belong with the others: {list_some(stray, 4)}. "
        "If they are left over from another save, move them away."
    )
