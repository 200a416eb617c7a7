"""A `*_model_states.pt` file: the module's state dict, and the description of the run."""

from __future__ import annotations

from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.errors import UnsupportedError
from shardfmt.format.strict_json import count, reading_file
from shardfmt.interop.deepspeed.files import read_file
from shardfmt.interop.reassembly.saved import as_dict, as_list, as_named, as_sizes, dotted
from shardfmt.layout import Shape
from shardfmt.layout.mesh import MAX_RANKS

Shapes = dict[str, Shape]

# These have no place under our usual names, and are kept together in one value.
_RUN_KEYS = (
    "ds_version",
    "ds_config",
    "global_steps",
    "global_samples",
    "skipped_steps",
    "dp_world_size",
    "mp_world_size",
    "data_sampler",
    "random_ltd",
    "sparse_tensor_module_names",
    "csr_tensor_module_names",
)


class ModelFile:
    """The keys that DeepSpeed writes, checked. All other keys are the trainer's `client_state`."""

    def __init__(self, source: Source, path: str) -> None:
        self.path, self.url = path, source.store.url(path)
        saved = read_file(source, path)
        with reading_file(self.url):
            self._take_keys(as_dict(saved, "what it holds"))
        if self.client_state.pop("ds_autoep_layers", None):
            raise UnsupportedError(
                f"{self.url} has experts in the layout of DeepSpeed's AutoEP, which is not read; load the "
                "checkpoint in DeepSpeed, and save the whole model from there"
            )

    def _take_keys(self, saved: dict[Any, Any]) -> None:
        self.run = {key: saved.pop(key) for key in _RUN_KEYS if key in saved}
        config = self.run.get("ds_config")
        self.config: dict[str, Any] = config if isinstance(config, dict) else {}  # it may be a file's path
        self.dp = count(self.run.get("dp_world_size"), "'dp_world_size'", MAX_RANKS, least=1)
        self.mp = count(self.run.get("mp_world_size"), "'mp_world_size'", MAX_RANKS, least=1)
        degrees = as_dict(saved.pop("checkpoint_parallel_dimensions", None) or {}, "the parallel dimensions")
        self.tp = count(degrees.get("tp_degree", 0), "'tp_degree'", MAX_RANKS)
        """Zero in releases that did not record it."""

        module = saved.pop("module", None)
        self.pipeline = module is None
        """Whether the weights are in the pipeline engine's layer files."""
        self.module = dotted(as_dict(module or {}, "'module'"))
        self.buffers = [str(name) for name in as_list(saved.pop("buffer_names", None) or [], "the buffers")]
        shared = as_named(saved.pop("shared_params", None) or {}, "'shared_params'")
        self.shared = {alias: str(name) for alias, name in shared.items()}
        self.expert_counts = as_sizes(saved.pop("num_experts", None) or [], "'num_experts'")
        self.tp_rules = as_dict(saved.pop("universal_checkpoint_info", None) or {}, "the tp rules")

        groups = saved.pop("param_shapes", None) or []
        if isinstance(groups, dict):
            raise too_old(self.url)
        self.param_shapes = [_shapes(group, "'param_shapes'") for group in as_list(groups, "'param_shapes'")]
        """The parameters of each flat tensor of the optimizer, in the order in which they lie there."""
        self.frozen_shapes = _shapes(saved.pop("frozen_param_shapes", None) or {}, "'frozen_param_shapes'")
        fragments = saved.pop("frozen_param_fragments", {})
        self.frozen_excluded = fragments is None and self.stage >= 2
        self.frozen_fragments = as_named(fragments or {}, "'frozen_param_fragments'")

        self.optimizer = saved.pop("optimizer", None)
        """The optimizer's state, where ZeRO is off."""
        self.scheduler = saved.pop("lr_scheduler", None)
        self.client_state = saved

    def zero_option(self, key: str) -> Any:
        options = self.config.get("zero_optimization")
        return options.get(key) if isinstance(options, dict) else None

    @property
    def stage(self) -> int:
        """The ZeRO stage that the config names."""
        stage = self.zero_option("stage")
        return stage if type(stage) is int else 0


def _shapes(saved: object, what: str) -> Shapes:
    return {name: as_sizes(shape, f"a shape in {what}") for name, shape in as_named(saved, what).items()}


def too_old(url: str) -> UnsupportedError:
    return UnsupportedError(
        f"{url} does not list the parameters of each group, so it comes from an early release of DeepSpeed; "
        "convert it with the zero_to_fp32.py that lies beside it"
    )
