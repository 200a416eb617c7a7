"""Writes and compares nanotron folders with torch and safetensors alone, as an independent answer."""

import json
from dataclasses import dataclass, field

import torch
import yaml
from safetensors import safe_open
from safetensors.torch import save_file

from tests.tensors import assert_same, random_tensor

EMBEDDING = "model.token_position_embeddings.pp_block.token_embedding.weight"
FINAL_NORM = "model.final_layer_norm.pp_block.weight"
HEAD = "model.lm_head.pp_block.weight"
QKV = "model.decoder.0.pp_block.attn.qkv_proj.weight"
STATE_KEYS = ("exp_avg", "exp_avg_sq", "master")

HIDDEN, HEADS, KV_HEADS, INTERMEDIATE = 8, 4, 2, 12
GLOBAL_BATCH = 60

# Each parameter of a layer: its shape, the dimension that tp cuts, and the fused chunks along that.
LAYER = {
    "input_layernorm.weight": ((HIDDEN,), None, None),
    "attn.qkv_proj.weight": ((16, HIDDEN), 0, [8, 4, 4]),
    "attn.o_proj.weight": ((HIDDEN, HIDDEN), 1, None),
    "post_attention_layernorm.weight": ((HIDDEN,), None, None),
    "mlp.gate_up_proj.weight": ((2 * INTERMEDIATE, HIDDEN), 0, [INTERMEDIATE, INTERMEDIATE]),
    "mlp.down_proj.weight": ((HIDDEN, INTERMEDIATE), 1, None),
    "mlp.down_proj.bias": ((HIDDEN,), None, None),
}


@dataclass
class Run:
    """The state of a small Llama, in whole tensors under shardfmt's names."""

    layers: int = 2
    vocabulary: int = 10
    tokens: int | None = None  # what config.yaml states, if `vocabulary` has padding
    tied: bool = True
    masters: bool = True
    stepped: bool = True
    version: str = "1.5"
    scheduler_per_rank: bool = True
    divisible_by: int = 1
    row_bias: bool = False
    tensors: dict = field(default_factory=dict)

    def __post_init__(self):
        rows = ((self.vocabulary, HIDDEN), 0, None)
        self.parameters = {
            EMBEDDING: rows,
            **{
                f"model.decoder.{i}.pp_block.{name}": LAYER[name]
                for i in range(self.layers)
                for name in LAYER
            },
            FINAL_NORM: ((HIDDEN,), None, None),
            **({} if self.tied else {HEAD: rows}),
        }
        if not self.row_bias:
            self.parameters = {name: p for name, p in self.parameters.items() if not name.endswith(".bias")}
        keys = [key for key in STATE_KEYS if (self.masters if key == "master" else self.stepped)]
        for name, (shape, _, _) in self.parameters.items():
            dtypes = {f"optimizer/state/{name}/{key}": torch.float32 for key in keys}
            for full, dtype in {f"model/{name}": torch.bfloat16, **dtypes}.items():
                self.tensors.setdefault(full, random_tensor(shape, dtype, seed=len(self.tensors)))

    def with_rows(self, kept, rows, tokens):
        """The same run with the first `kept` rows of its vocabulary, then zeros up to `rows`."""
        tensors = {
            name: torch.cat([whole[:kept], whole.new_zeros(rows - kept, HIDDEN)])
            if EMBEDDING in name or HEAD in name
            else whole
            for name, whole in self.tensors.items()
        }
        settings = {key: value for key, value in vars(self).items() if key != "parameters"}
        return Run(**{**settings, "vocabulary": rows, "tokens": tokens, "tensors": tensors})

    def write(self, folder, tp=1, dp=1, zero=0, stages=None):
        """`stages` is the number of layers on each pipeline rank."""
        return _Writer(self, folder, tp, dp, zero, stages or [self.layers]).write()


class _Writer:
    def __init__(self, run, folder, tp, dp, zero, stages):
        self.run, self.folder, self.tp, self.dp, self.zero, self.pp = run, folder, tp, dp, zero, len(stages)
        self.stages, layer = [], 0
        for count in stages:
            mine = [str(number) for number in range(layer, layer + count)]
            self.stages.append([name for name in run.parameters if name.split(".")[2] in mine])
            layer += count
        self.stages[0].insert(0, EMBEDDING)
        self.stages[-1] += [FINAL_NORM, *([EMBEDDING] * (self.pp > 1) if run.tied else [HEAD])]

    def write(self):
        for pp, stage in enumerate(self.stages):
            for tp in range(self.tp):
                names = [name for name in stage if tp == 0 or not name.endswith("down_proj.bias")]
                for name in names:
                    if name != EMBEDDING or pp == 0:
                        self.weight(name, pp, tp)
                for dp in range(self.dp if self.zero else 1):
                    self.optimizer(names, pp, dp, tp)
                self.scheduler(names, pp, tp)
        self.path("optimizer/optimizer_config.json").write_text(json.dumps(self.optimizer_config()))
        self.path("checkpoint_metadata.json").write_text(json.dumps(self.metadata()))
        self.path("model_config.json").write_text(json.dumps(self.model_config()))
        self.path("config.yaml").write_text(yaml.dump(self.run_config()))
        return self.folder

    def path(self, name):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def shard(self, name, whole, tp):
        shape, dim, chunks = self.run.parameters[name]
        if dim is None:
            return whole
        parts = whole.split(chunks or shape[dim], dim)
        return torch.cat([part.chunk(self.tp, dim)[tp] for part in parts], dim)

    def weight(self, name, pp, tp):
        shape, dim, chunks = self.run.parameters[name]
        data = {"data": self.shard(name, self.run.tensors[f"model/{name}"], tp).contiguous()}
        stem = "model/" + "/model_".join(name.rsplit(".", 1)).replace(".", "/")
        if dim is None:
            return save_file(data, self.path(f"{stem}.safetensors"), {})

        def region(start, length):
            bounds = ["None,None,None"] * 2
            bounds[dim] = f"{start},{start + length},None"
            return "|".join(bounds)

        pairs, start = [], 0
        for size in chunks or [shape[dim]]:
            local = region(start // self.tp, size // self.tp) if chunks else "None,None,None|None,None,None"
            pairs.append(f"{local}#{region(start + tp * size // self.tp, size // self.tp)}")
            start += size
        metadata = {"version": self.run.version, "unsharded_shape": str(shape)}
        path = self.path(f"{stem}_pp-rank-{pp}-of-{self.pp}_tp-rank-{tp}-of-{self.tp}.safetensors")
        return save_file(data, path, {**metadata, "local_global_slices_pairs": ";".join(pairs)})

    def groups(self, names):
        """Each parameter has a rate of its own, so that a mix-up shows. Version 1.2 has one group."""
        if self.run.version == "1.2":
            return [(0.5, names)]
        return [(1 / (2 + list(self.run.parameters).index(name)), [name]) for name in names]

    def optimizer(self, names, pp, dp, tp):
        def held(name, full):
            shard = self.shard(name, self.run.tensors[full], tp)
            return shard.flatten().tensor_split(self.dp)[dp] if self.zero else shard

        mine = [name for name in names if held(name, f"model/{name}").numel()]
        stepped = dict(enumerate(mine)) if self.run.stepped else {}
        saved = {
            "state": {
                index: {
                    "step": torch.tensor(3.0),
                    **{key: held(name, f"optimizer/state/{name}/{key}") for key in STATE_KEYS[:2]},
                }
                for index, name in stepped.items()
            },
            "param_groups": [
                {
                    "lr": rate / 4,
                    "initial_lr": rate,
                    "betas": (0.9, 0.95),
                    "params": [mine.index(name) for name in members if name in mine],
                }
                for rate, members in self.groups(names)
            ],
            "names": stepped,
        }
        if self.run.masters:
            saved["gradient_accumulator"] = {
                name: held(name, f"optimizer/state/{name}/master") for name in mine
            }
        replica = f"_dp-{dp}-of-{self.dp}" if self.zero else ""
        ranks = f"pp-{pp}-of-{self.pp}{replica}_tp-{tp}-of-{self.tp}_exp-0-of-1"
        torch.save(saved, self.path(f"optimizer/optimizer_{ranks}.pt"))

    def scheduler(self, names, pp, tp):
        rates = [rate for rate, _ in self.groups(names)]
        last = [rate / 4 for rate in rates]
        saved = {"base_lrs": rates, "last_epoch": 3, "_last_lr": last, "lr_lambdas": [{}] * len(rates)}
        if self.run.scheduler_per_rank:
            ranks = f"pp-{pp}-of-{self.pp}_tp-{tp}-of-{self.tp}_exp-0-of-1"
            torch.save(saved, self.path(f"lr_scheduler/lr_scheduler_{ranks}.pt"))
        elif pp == 0:
            torch.save(saved, self.path("lr_scheduler/lr_scheduler.pt"))

    def optimizer_config(self):
        sizes = {"tp_size": self.tp, "dp_size": self.dp, "pp_size": self.pp, "expert_parallel_size": 1}
        kind = "OptimizerFromGradientAccumulator" if self.run.masters else "NamedOptimizer"
        config = {"type": kind, "parallelism": {key: str(size) for key, size in sizes.items()}, "configs": {}}
        if not self.zero:
            return config
        offsets, shapes = {}, {}
        for name in self.stages[0]:
            shard = self.shard(name, self.run.tensors[f"model/{name}"], 0)
            ranges = [part.tolist() for part in torch.arange(shard.numel()).tensor_split(self.dp)]
            offsets[name] = {str(dp): [str(r[0]), str(r[-1] + 1)] for dp, r in enumerate(ranges) if r}
            shapes[name] = [str(size) for size in shard.shape]
        configs = {"param_name_to_dp_rank_offsets": offsets, "orig_param_shapes": shapes}
        return {**config, "type": "ZeroDistributedOptimizer", "configs": configs}

    def metadata(self):
        version, metas = self.run.version, {"last_train_step": 3, "consumed_train_samples": 180}
        record = {"version": version, "tp": self.tp, "dp": self.dp, "metas": metas}
        stage = {"name": "stable", "start_training_step": 1, "consumed_train_samples": 180}
        if version >= "1.3":
            record["custom_metas"] = {"note": "naïve", "scores": [1, 2.5]}
            metas.update(last_stage_idx=0, data_stages=[stage])
        if version >= "1.5":
            record["cp"], metas["consumed_tokens_total"] = 2, 720
            stage.update(sequence_length=4, consumed_tokens_per_dataset_folder={"data/train": 720})
        return record

    def model_config(self):
        return {
            "is_llama_config": True,
            "hidden_size": HIDDEN,
            "intermediate_size": INTERMEDIATE,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "num_hidden_layers": self.run.layers,
            "tie_word_embeddings": self.run.tied,
            "vocab_size": self.run.vocabulary,
        }

    def run_config(self):
        return {
            "model": {
                "make_vocab_size_divisible_by": self.run.divisible_by,
                "model_config": self.model_config() | {"vocab_size": self.run.tokens or self.run.vocabulary},
            },
            "optimizer": {"zero_stage": self.zero},
            "parallelism": {"tp": self.tp, "dp": self.dp, "pp": self.pp},
            "tokens": {"micro_batch_size": GLOBAL_BATCH // self.dp, "batch_accumulation_per_replica": 1},
        }


def files_of(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(str(path) for path in paths if path.parts[0] != "random")


def contents_of(path):
    if path.suffix == ".pt":
        return torch.load(path, weights_only=True)
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
            if "np.int64(" in metadata.get("unsharded_shape", ""):
                metadata["unsharded_shape"] = (
                    metadata["unsharded_shape"].replace("np.int64(", "").replace(")", "", 1)
                )
            return {"metadata": metadata, "tensors": file.get_tensors()}
    return (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_text())


def assert_same_tree(actual, expected, where=""):
    if isinstance(expected, torch.Tensor):
        return assert_same(actual, expected, where)
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        if where.endswith(("/state", "/names", "/gradient_accumulator")):
            assert list(actual) == list(expected), where
        actual, expected, keys = [actual[key] for key in expected], list(expected.values()), list(expected)
    elif isinstance(expected, list | tuple):
        keys = range(len(expected))
    else:
        assert actual == expected, where
        return None
    for key, one, other in zip(keys, actual, expected, strict=True):
        assert_same_tree(one, other, f"{where}/{key}")
    return None


def assert_same_folder(actual, expected):
    assert files_of(actual) == files_of(expected)
    for name in files_of(expected):
        assert_same_tree(contents_of(actual / name), contents_of(expected / name), name)


def assert_holds(checkpoint, tensors):
    assert tensors
    for name, whole in tensors.items():
        assert_same(checkpoint.read(name), whole, name)
