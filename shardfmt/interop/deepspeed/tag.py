"""The folder of one tag: its model files, and the mesh that wrote them."""

from __future__ import annotations

from shardfmt.engine.read.source import Source
from shardfmt.engine.threads import run_all
from shardfmt.errors import UnsupportedError
from shardfmt.format.strict_json import damaged
from shardfmt.interop.deepspeed.files import Numbers, TagFiles
from shardfmt.interop.deepspeed.model_file import ModelFile
from shardfmt.interop.torch_save.read import small_read_threads
from shardfmt.layout import Axes
from shardfmt.layout.mesh import MAX_RANKS
from shardfmt.storage import Listing


class Tag:
    """Reads all model files, and checks that they are complete and come from one save.

    DeepSpeed numbers model-parallel ranks stage by stage, so that number is `stage * tp + tp_rank`.
    """

    def __init__(self, source: Source, listing: Listing) -> None:
        self.source, self.url = source, source.store.url()
        self.files = TagFiles(self.url, listing)
        if not self.files.models:
            raise self.files.incomplete(["its *_model_states.pt files, which name the parameters"])
        self.first = ModelFile(source, next(iter(self.files.models.values())))
        self.dp, self.mp = self.first.dp, self.first.mp
        if self.dp * self.mp > MAX_RANKS:
            raise damaged(self.first.url, f"it describes more than {MAX_RANKS} ranks")
        if self.files.weights_partitioned:
            self._refuse_other_partitionings(listing)
            form = "zero_pp_rank_{dp}_mp_rank_{mp:02}_model_states.pt"
            self.files.check_grid(self.files.models, self.dp, self.mp, form)
        else:
            self.files.check_grid(self.files.models, 1, self.mp, "mp_rank_{mp:02}_model_states.pt")
        found = run_all(self._read_model, self.files.models, small_read_threads(source.store))
        self.models = dict(zip(self.files.models, found, strict=True))
        """By data-parallel and model-parallel rank."""
        self.tp = self._tp_size()
        self.pp = self.mp // self.tp

    @property
    def axes(self) -> Axes:
        return ("pp", self.pp), ("dp", self.dp), ("tp", self.tp)

    def stages(self, tp_rank: int) -> range:
        """The model-parallel ranks that have this place in their stages."""
        return range(tp_rank, self.mp, self.tp)

    def _refuse_other_partitionings(self, listing: Listing) -> None:
        mics = self.first.zero_option("mics_shard_size")
        if type(mics) is int and 0 < mics < self.dp:
            what = "partitions that MiCS replicates"
        elif "offloaded_tensors" in listing.folders:
            what = "its masters in offloaded_tensors/, as NVMe offload swaps them"
        else:
            return
        raise UnsupportedError(
            f"{self.url} is a ZeRO-3 checkpoint with {what}, which is not read; load it in DeepSpeed, and "
            "save it without that option"
        )

    def _read_model(self, ranks: Numbers) -> ModelFile:
        if ranks == (0, 0):
            return self.first
        model = ModelFile(self.source, self.files.models[ranks])
        for key in ("global_steps", "global_samples", "dp_world_size", "mp_world_size"):
            ours, theirs = model.run.get(key), self.first.run.get(key)
            if type(ours) is int and type(theirs) is int and ours != theirs:
                fault = f"its {key} is {ours}, and that of {self.first.path} is {theirs}"
                raise damaged(model.url, f"{fault}, so it comes from another save")
        if ranks[0]:  # with thousands of ranks, these copies of what rank 0 has would fill the memory
            model.module, model.param_shapes, model.tp_rules = {}, [], {}
        return model

    def _tp_size(self) -> int:
        if self.first.tp:
            size = self.first.tp
        elif self.first.pipeline:  # older releases did not record it, but the layer files show it
            size = 1 + max((tp_rank for _, tp_rank in self.files.layers), default=0)
        else:
            size = self.mp
        if self.mp % size:
            raise damaged(self.first.url, f"{self.mp} model-parallel ranks are not stages of {size} each")
        return size
