"""Reads the `model` folder: one safetensors file for each parameter and tp rank."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardfmt.engine.read.headers import read_safetensors_header
from shardfmt.engine.threads import run_all
from shardfmt.errors import DamagedError
from shardfmt.format.catalogue import PieceInfo, Placement, TensorInfo
from shardfmt.format.dtypes import DType
from shardfmt.format.strict_json import damaged, reading_file
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.model import HEAD, Model, row_biases
from shardfmt.interop.nanotron.paths import Rank, Topology, WeightFile
from shardfmt.layout import Hint, Layout, Shape, SlicesPair, Split
from shardfmt.layout.cover import cover_fault
from shardfmt.layout.infer import infer_split
from shardfmt.layout.layout import whole_layout
from shardfmt.storage import Store


class WeightShard(NamedTuple):
    """One weight file: where its data starts, which part it holds, and the rule that gives that part."""

    path: str
    dtype: DType
    offset: int
    layout: Layout
    rule: Split | None


class SavedWeight(NamedTuple):
    """One parameter, checked to be whole."""

    dtype: DType
    shape: Shape
    shards: dict[tuple[int, int], WeightShard]
    """By tp rank and expert rank. Along an axis that does not divide the parameter, there is only rank 0."""
    stage: int | None
    """Unknown for a replicated parameter."""
    rules: tuple[Split, ...] | None
    """None if no rule gives the shards."""

    def layout(self, rank: Rank) -> Layout:
        """The part that a rank has."""
        places = ((rank.tp, rank.expert), (rank.tp, 0), (0, 0))
        return next(self.shards[place] for place in places if place in self.shards).layout

    def tensor(self, name: str, stage: int, sizes: Topology) -> TensorInfo:
        pieces: dict[Layout, PieceInfo] = {}
        for (tp, expert), (path, _, offset, layout, _) in self.shards.items():
            rank = sizes.number(Rank(stage, 0, tp, expert))
            pieces.setdefault(layout, PieceInfo(layout, path, rank, offset=offset))
        hint = Hint(sizes.axes, self.rules) if self.rules else None
        return TensorInfo(name, self.dtype, self.shape, Placement(pieces.values()), hint)


def first_rank_only(weights: Mapping[str, SavedWeight]) -> set[str]:
    """The parameters that only tp rank 0 has."""
    rules = {name: weight.rules for name, weight in weights.items() if weight.rules is not None}
    return row_biases({name: next(iter(splits), None) for name, splits in rules.items()})


def read_weights(
    store: Store, tp: int, model: Model, threads: int
) -> tuple[dict[str, SavedWeight], int, int]:
    """Each parameter, and the pipeline and expert sizes that the names of the files state."""
    sizes = paths.files_in(store, paths.MODEL)
    parsed = {path: paths.parse_weight_path(path) for path in sizes}
    files = [file for file in parsed.values() if file]
    # The metadata does not record pp. The size that most files state counts, and the others are strays.
    stated = Counter(file.sizes.pp for file in files if file.sizes and file.sizes.tp == tp)
    pp = max(stated, key=stated.__getitem__, default=1)
    if stray := [path for path, file in parsed.items() if not (file and _belongs(file, pp, tp, model))]:
        raise paths.mixed(store, stray)
    grouped: dict[str, list[WeightFile]] = {}
    for file in files:
        grouped.setdefault(file.parameter, []).append(file)
    if not grouped:
        raise paths.incomplete(store, [f"the weights in {paths.MODEL}/"])
    if missing := model.missing(grouped):
        raise paths.incomplete(store, [f"the weight {name}" for name in missing])
    weights = run_all(lambda group: _weight(store, group, sizes, model), list(grouped.values()), threads)
    experts = max(file.sizes.expert if file.sizes else 1 for file in files)
    return dict(zip(grouped, weights, strict=True)), pp, experts


def _belongs(file: WeightFile, pp: int, tp: int, model: Model) -> bool:
    """Whether a run of this model, at these sizes, could have written the file."""
    if model.tied and file.parameter == HEAD:
        return False
    if model.known and file.parameter.startswith("model.decoder.") and model.block(file.parameter) is None:
        return False
    if file.sizes is None:
        return not model.is_sharded(file.parameter)
    return (file.sizes.pp, file.sizes.tp) == (pp, tp)


def _weight(store: Store, files: Sequence[WeightFile], sizes: Mapping[str, int], model: Model) -> SavedWeight:
    shards = {place: _shard(store, file, sizes[file.path]) for place, file in _by_place(store, files).items()}
    first, parameter = shards[0, 0], files[0].parameter
    shape = first.layout.unsharded_shape
    for shard in shards.values():
        if shard.dtype != first.dtype or shard.layout.unsharded_shape != shape:
            fault = f"its dtype or unsharded shape differs from that of {first.path}"
            raise damaged(store.url(shard.path), fault)
    # The tp ranks of an expert may hold the same elements, and so may nothing else.
    layouts = [shard.layout for shard in shards.values()]
    distinct = list(dict.fromkeys(layouts)) if any(expert for _, expert in shards) else layouts
    if uncovered := cover_fault(shape, distinct):
        raise damaged(store.url(first.path.rpartition("/")[0]), f"of {parameter}, {uncovered}")
    if files[0].rank is None:
        return SavedWeight(first.dtype, shape, shards, None, ())
    rules = None
    if first.rule is not None and all(shard.rule == first.rule for shard in shards.values()):
        rules = (model.refined(parameter, shape, first.rule),)
    return SavedWeight(first.dtype, shape, shards, files[0].rank.pp, rules)


def _by_place(store: Store, files: Sequence[WeightFile]) -> dict[tuple[int, int], WeightFile]:
    """The files of one parameter, which must be one for each rank of one stage."""
    _, parameter, rank, sizes = files[0]
    found: dict[tuple[int, int], WeightFile] = {}
    for file in files:
        place = (file.rank.tp, file.rank.expert) if file.rank else (0, 0)
        if place in found or file.sizes != sizes or (file.rank or Rank()).pp != (rank or Rank()).pp:
            raise paths.mixed(store, [f"{file.path} beside {found.get(place, files[0]).path}"])
        found[place] = file
    if rank and sizes and len(found) < sizes.tp * sizes.expert:
        places = ((tp, expert) for tp in range(sizes.tp) for expert in range(sizes.expert))
        absent = itertools.islice((place for place in places if place not in found), 4)
        raise paths.incomplete(
            store, [paths.weight_path(parameter, Rank(rank.pp, 0, *p), sizes) for p in absent]
        )
    return dict(sorted(found.items()))


def _shard(store: Store, file: WeightFile, size: int) -> WeightShard:
    from shardfmt.format.metadata import TensorMetadata  # imports packaging, which is slow

    spans, metadata = read_safetensors_header(store, file.path, size)
    with reading_file(store.url(file.path)):
        if spans.keys() != {paths.WEIGHT_KEY}:
            raise DamagedError(f"it must hold one tensor, named {paths.WEIGHT_KEY!r}")
        dtype, shape, offset, _ = spans[paths.WEIGHT_KEY]
        if file.rank is None or file.sizes is None:
            if "local_global_slices_pairs" in metadata:
                raise DamagedError("it holds a shard, and its name is that of a whole tensor")
            return WeightShard(file.path, dtype, offset, whole_layout(shape), None)
        place = TensorMetadata.from_str_dict(metadata)
        pairs = place.local_global_slices_pairs
        layout = Layout(place.unsharded_shape, shape, pairs)
        if layout._real != layout._numel:
            raise DamagedError("its slice pairs leave out some of its elements")
        if file.sizes.expert > 1:
            return WeightShard(file.path, dtype, offset, layout, None)
        return WeightShard(
            file.path, dtype, offset, layout, _rule(pairs, layout, file.sizes.tp, file.rank.tp)
        )


def _rule(pairs: Sequence[SlicesPair], layout: Layout, tp: int, rank: int) -> Split | None:
    """The rule that gives `rank` this shard, if there is one."""
    if rule := infer_split(pairs, layout, "tp", tp, rank):
        return rule
    # Another rank's shard is refused, since this rank's optimizer state would be placed by its pairs.
    for other in range(tp):
        if infer_split(pairs, layout, "tp", tp, other):
            raise DamagedError(f"it holds the shard of tp rank {other}")
    return None
