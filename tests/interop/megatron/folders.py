"""Writes Megatron's files with `torch.cat`, `pad` and `chunk`, from whole tensors."""

import argparse
import io
import json
import pickle
import re
from collections import defaultdict

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.nn.functional import pad

from tests.interop.reassembly.checks import trained

EMBEDDING = "embedding.word_embeddings.weight"
KEYS = {"param": "master", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}
LAYER = {
    "input_layernorm.weight": (12,),
    "self_attention.linear_proj.weight": (12, 12),
    "self_attention.linear_qkv.weight": (24, 12),
    "pre_mlp_layernorm.weight": (12,),
    "mlp.linear_fc1.weight": (20, 12),
    "mlp.linear_fc2.weight": (12, 10),
}
TE_NAMES = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
GROUPS = [{"wd_mult": mult, "weight_decay": 0.1 * mult, "lr": 0.01, "step": 2} for mult in (1.0, 0.0)]


def state(layers=2, seed=0, tied=False):
    shapes = {EMBEDDING: (16, 12)}
    for layer in range(layers):
        shapes |= {f"decoder.layers.{layer}.{name}": shape for name, shape in LAYER.items()}
    shapes["decoder.final_layernorm.weight"] = (12,)
    return trained(shapes if tied else {**shapes, "output_layer.weight": (16, 12)}, seed=seed)


def arguments(expected, tp, pp, **more):
    args = {
        "num_layers": sum("model/" in name and "linear_qkv" in name for name in expected),
        "hidden_size": 12,
        "num_attention_heads": 4,
        "group_query_attention": True,
        "num_query_groups": 2,
        "kv_channels": 3,
        "max_position_embeddings": 32,
        "vocab_size": 14,
        "swiglu": True,
        "normalization": "RMSNorm",
        "position_embedding_type": "rope",
        "untie_embeddings_and_output_weights": "model/output_layer.weight" in expected,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "consumed_train_samples": 16,
    }
    return argparse.Namespace(**args | more)


def te_name(name):
    for ours, theirs in TE_NAMES.items():
        name = name.replace(ours, theirs)
    return name


def blocks(name, whole, tp, rank):
    """The parts of a rank's shard, each with its corner in the whole tensor."""
    if whole.ndim == 1:
        return [((0,), whole)]
    dim = 1 if "proj" in name or "fc2" in name else 0
    count = 2 * tp if "fc1" in name else tp
    parts = whole.chunk(count, dim)
    corners = [(0, i * parts[0].shape[1]) if dim else (i * parts[0].shape[0], 0) for i in range(count)]
    return list(zip(corners, parts, strict=True))[rank::tp]


def shard(name, whole, tp, rank):
    return torch.cat([part for _, part in blocks(name, whole, tp, rank)])


def stage_names(expected, layers, first, last, te=False):
    """A stage's parameters in the order of its module. A last stage has a copy of a tied embedding."""
    parts = list(LAYER)
    if te:  # the input norm lies inside linear_qkv
        parts[:2] = parts[1::-1]
    names = [EMBEDDING] if first else []
    names += [f"decoder.layers.{layer}.{part}" for layer in layers for part in parts]
    if last:
        names.append("decoder.final_layernorm.weight")
        if "model/output_layer.weight" in expected:
            names.append("output_layer.weight")
        elif not first:
            names.append(EMBEDDING)
    return names


def buckets(expected, names, tp, rank, each):
    """Buckets of `each` parameters in reverse order. Each starts at a multiple of 64, after rubbish."""
    found = []
    for start in range(0, len(names), each):
        bucket = {}
        for key, ours in KEYS.items():
            flat = torch.empty(0)
            for name in names[::-1][start : start + each]:
                own = shard(name, expected[f"optimizer/state/{name}/{ours}"], tp, rank)
                flat = torch.cat([pad(flat, (0, -len(flat) % 64), value=float("nan")), own.flatten()])
            bucket[key] = flat
        found.append(bucket)
    return found


def gathered(all_buckets):
    flats = {key: torch.cat([bucket[key] for bucket in all_buckets]) for key in KEYS}
    return {(torch.bfloat16, torch.float32): {**flats, "numel_unpadded": len(flats["param"])}}


class DcpFolder:
    """Collects chunks and objects, and writes them as DCP does."""

    def __init__(self):
        self.data, self.storage, self.items = io.BytesIO(), {}, {}

    def _store(self, index, item):
        buffer = io.BytesIO()
        torch.save(item, buffer)
        self.storage[index] = _StorageInfo(
            "__0_0.distcp", self.data.tell(), self.data.write(buffer.getvalue())
        )

    def add_chunk(self, key, shape, corner, chunk):
        index = dcp.MetadataIndex(key, torch.Size(corner))
        if index not in self.storage:
            self._store(index, chunk.clone(memory_format=torch.contiguous_format))
            empty = dcp.TensorStorageMetadata(dcp.TensorProperties(chunk.dtype), torch.Size(shape), [])
            self.items.setdefault(key, empty).chunks.append(
                dcp.ChunkStorageMetadata(index.offset, chunk.shape)
            )

    def add_object(self, key, item):
        self._store(dcp.MetadataIndex(key), [item])
        self.items[key] = dcp.BytesStorageMetadata()

    def write(self, folder):
        folder.mkdir(parents=True)
        (folder / "__0_0.distcp").write_bytes(self.data.getvalue())
        (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(self.items, None, self.storage)))
        (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))


def _add_stacked(files, prefix, name, whole, layers, tp, grid=False):
    layer = re.search(r"layers\.(\d+)\.", name)
    key = prefix + re.sub(r"layers\.\d+\.", "layers.", te_name(name))
    before, count = ((int(layer[1]),), (layers,)) if layer else ((), ())
    for corner, part in (block for rank in range(tp) for block in blocks(name, whole, tp, rank)):
        if not grid:
            files.add_chunk(key, (*count, *whole.shape), (*before, *corner), part[None] if layer else part)
            continue
        cells = [size // own for size, own in zip(whole.shape, part.shape, strict=True)]
        cell = [start // own for start, own in zip(corner, part.shape, strict=True)]
        for start, flat in zip((0, 5), part.flatten().tensor_split([5]), strict=True):
            chunk = flat.reshape(*[1] * (len(count) + len(cells)), -1)
            files.add_chunk(key, (*count, *cells, part.numel()), (*before, *cell, start), chunk)


def write_torch_dist(
    folder, expected, form, tp=2, pp=1, te=False, each=4, extend=None, groups=GROUPS, **more
):
    """`form` is that of the optimizer: "buckets", "gathered", "model_space", "grid" or None."""
    args, files = arguments(expected, tp, pp, **more), DcpFolder()
    layers = args.num_layers
    for name in stage_names(expected, range(layers), True, True):
        _add_stacked(files, "", name, expected[f"model/{name}"], layers, tp)
        for key, ours in KEYS.items() if form in ("model_space", "grid") else ():
            whole = expected[f"optimizer/state/{name}/{ours}"]
            _add_stacked(files, f"optimizer.state.{key}.", name, whole, layers, tp, form == "grid")
    for number in range(pp * tp):
        stage, rank = divmod(number, tp)
        own = range(layers // pp * stage, layers // pp * (stage + 1))
        prefix = f"optimizer.distributed.dp_group_idx_{number}"
        flats = buckets(expected, stage_names(expected, own, stage == 0, stage == pp - 1, te), tp, rank, each)
        if form == "gathered":
            files.add_object(f"{prefix}.param_state/shard_0_1", {0: gathered(flats)})
        for index, bucket in enumerate(flats) if form == "buckets" else ():
            for key, flat in bucket.items():
                name = f"{prefix}.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32).bucket_idx_{index}.{key}"
                for start in range(0, len(flat), 150):
                    files.add_chunk(name, flat.shape, (start,), flat[start : start + 150])
        files.add_object(
            f"rng_state/shard_{stage}.{rank}_{pp}.{tp}", [{"torch_rng_state": torch.tensor([number])}]
        )
    if extend:
        extend(files)
    files.write(folder)
    common = {"args": args, "iteration": 2, "optimizer": {"optimizer": {"param_groups": groups}}}
    torch.save({**common, "opt_param_scheduler": {"num_steps": 16}}, folder / "common.pt")
    return folder


def write_legacy(folder, expected, tp=2, pp=1, virtual=1, te=False, **more):
    args = arguments(expected, tp, pp, **more)
    each = args.num_layers // (pp * virtual)
    for number in range(pp * tp):
        stage, rank = divmod(number, tp)
        args.rank = number
        saved, optimizer = defaultdict(dict, args=args, iteration=2), {"buckets_coalesced": True}
        for chunk in range(virtual):
            first = (chunk * pp + stage) * each
            names = stage_names(
                expected, range(first, first + each), first == 0, first + each == args.num_layers, te
            )
            for position, name in enumerate(names):
                local = re.sub(
                    r"(?<=layers\.)\d+", lambda found, first=first: str(int(found[0]) - first), name
                )
                local = "output_layer.weight" if name == EMBEDDING and position else local
                model = saved[f"model{chunk}" if virtual > 1 else "model"]
                model[te_name(local) if te else local] = shard(name, expected[f"model/{name}"], tp, rank)
            optimizer[chunk] = gathered(buckets(expected, names, tp, rank, 4))
        own = folder / (f"mp_rank_{rank:02}" + (f"_{stage:03}" if pp > 1 else ""))
        own.mkdir(parents=True)
        torch.save(
            {**saved, "optimizer": {"optimizer": {"param_groups": GROUPS}}}, own / "model_optim_rng.pt"
        )
        torch.save(optimizer, own / "distrib_optim.pt")
    return folder
