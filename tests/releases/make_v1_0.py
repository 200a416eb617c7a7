"""Wrote the fixtures in v1_0/. They are kept for good: run this only to add one, and only with release 1.0.

mkdir /tmp/release && git archive 97e791c1d4ca716276c81aefe5913ff63792ac2e shardfmt | tar -x -C /tmp/release
PYTHONPATH=/tmp/release:. python -P tests/releases/make_v1_0.py OUTPUT
"""

import os
import pickle
import shutil
import sys
import warnings
from pathlib import Path

import torch
from obstore.store import S3Store
from torch import nn

import shardfmt as sf
from tests.ranks import run_ranks
from tests.releases import contents
from tests.releases.contents import MOMENTS, SHAPES, step_weight, whole

RULES = {
    "embedding": [sf.Split("tp", 0)],
    "qkv": [sf.Split("tp", 0, chunks=(8, 2, 2))],
    "norm": [],
}


def tp_shard(name, tensor, tp_rank):
    if name == "norm":
        return tensor.clone()
    parts = tensor.split([8, 2, 2]) if name == "qkv" else [tensor]
    return torch.cat([part.chunk(2)[tp_rank] for part in parts])


def save_sharded(rank, path):
    """Two tensor-parallel ranks times two replicas, with ZeRO-1, fp32 masters and a tied head."""
    mesh = sf.Mesh(dp=2, tp=2)
    dp_rank, tp_rank = divmod(rank, 2)
    model, masters, moments = nn.Module(), {}, {}
    for name, shape in SHAPES.items():
        weight = nn.Parameter(tp_shard(name, whole(name, "weight"), tp_rank))
        model.register_parameter(name, sf.annotate(weight, mesh.layout(shape, *RULES[name])))
        layout = mesh.layout(shape, *RULES[name], sf.Flat("dp"))
        start, stop = layout.flat_range
        ranges = {
            kind: tp_shard(name, whole(name, kind), tp_rank).flatten()[start:stop].clone()
            for kind in ("master", *MOMENTS)
        }
        masters[name] = sf.Shard(ranges.pop("master"), layout)
        moments[name] = ranges
    model.head = model.embedding
    adam = torch.optim.AdamW([master.tensor for master in masters.values()], lr=contents.LEARNING_RATE)
    for name, master in masters.items():
        adam.state[master.tensor] = {"step": torch.tensor(float(contents.STEP)), **moments[name]}
    state = {
        "model": model,
        "optimizer": sf.OptimizerState(adam, masters, masters=True),
        "position": sf.PerRank(sf.DataPosition(episode=1, consumed_samples=100 + dp_rank), over="dp"),
        "seed": sf.PerRank(50 + rank),
        "progress": sf.TrainingMetadata(consumed_train_samples=201, last_train_step=contents.STEP),
        "settings": {"betas": (0.9, 0.95), "name": "tiny"},
    }
    sf.save(state, path, mesh=mesh, metadata={"commit": "3f2a"}, attachments={"config.json": b"{}\n"})


def save_run(root):
    """Steps 10, 20 and 30, then a rollback that saves 30 again and sets the first one aside."""
    manager = sf.CheckpointManager(root, metric="loss")
    manager.save(10, {"w": step_weight(10)}, {"loss": 3.0}, tags="warm")
    manager.save_position(20, 1, sf.DataPosition(episode=2, consumed_samples=440))
    manager.save(20, {"w": step_weight(20)}, {"loss": 1.0})
    manager.save(30, {"w": step_weight(30)}, {"loss": 0.5})
    manager.restore({"w": torch.zeros(4)}, 20)
    with warnings.catch_warnings(action="ignore"):
        manager.save(30, {"w": step_weight(30, attempt=1)}, {"loss": 2.0})
    manager.tag("release", 20)


def managers():
    for kind, root in contents.MANAGER_ROOTS.items():
        yield kind, sf.CheckpointManager(root)
    client = S3Store(
        "bucket",
        prefix="run",
        endpoint="http://127.0.0.1:9",
        access_key_id="dummy",
        secret_access_key="dummy",
        client_options={"allow_http": True},
    )
    yield "client", sf.CheckpointManager(client)
    root = contents.MANAGER_ROOTS["memory"]
    yield "options", sf.CheckpointManager(root, mesh=sf.Mesh(dp=1), **contents.MANAGER_OPTIONS)
    yield (
        "other-options",
        sf.CheckpointManager(
            root, keep_best=1, metric="loss", skip_poor=True, delete=shutil.rmtree, node_local=True
        ),
    )


def public_objects():
    mesh = sf.Mesh(dp=2, tp=2)
    layout = mesh.layout(SHAPES["qkv"], *RULES["qkv"], sf.Flat("dp", balanced=True), rank=3)
    pair = sf.SlicesPair((slice(0, 2),), (slice(2, 4),))
    stages = [sf.DataStageMetadata("web", 1, 600)]
    root = "memory://release-1.0/objects"
    manager = sf.CheckpointManager(root)
    saved = manager.save(1, {"w": torch.ones(2)}, {"loss": 1.0})
    manager.restore({"w": torch.zeros(2)})
    opened = sf.open(root)
    return {
        "mesh": mesh,
        "layout": layout,
        "explicit layout": sf.Layout((4,), (2,), [pair]),
        "shard": sf.Shard(torch.ones(2), sf.Layout((4,), (2,), [pair])),
        "stages": sf.Stages([]),
        "per rank": sf.PerRank(3, over="dp"),
        "per group": sf.PerGroup([(0.5, ["w"])]),
        "must match": sf.MustMatch({"seed": 0}),
        "random state": sf.RandomState(),
        "optimizer state": sf.OptimizerState(None, {}, masters=True),
        "position": sf.DataPosition(episode=2),
        "progress": sf.TrainingMetadata(600, 80, 0, stages),
        "tensor metadata": sf.TensorMetadata(opened.metadata.version, (pair,), (4,)),
        "checkpoint metadata": opened.metadata,
        "piece": opened.tensors["w"].pieces[0],
        "save report": saved,
        "load report": manager.load_report,
        "run entry": manager.list()[0],
        "prune report": manager.prune(),
        "verify report": sf.verify(root),
        "diff report": sf.diff(root, root),
        "write report": sf.reshard(root, f"{root}-copy"),
        "error": sf.DamagedError("cut short"),
    }


def main(output):
    os.environ.update(contents.CLOUD_ENVIRONMENT)
    run_ranks(4, save_sharded, output / "sharded")
    save_run(output / "run")
    sf.export(output / "sharded", output / "export.pt", format="torch", optimizer=True)
    sf.export(output / "sharded", output / "export.safetensors", format="safetensors", optimizer=True)
    pickles = output / "pickles"
    pickles.mkdir()
    for kind, manager in managers():
        (pickles / f"manager-{kind}.pickle").write_bytes(pickle.dumps(manager))
    layout = sf.Mesh(tp=2).layout(SHAPES["qkv"], *RULES["qkv"], rank=1)
    weight = nn.Parameter(tp_shard("qkv", whole("qkv"), 1))
    (pickles / "parameter.pickle").write_bytes(pickle.dumps(sf.annotate(weight, layout, tied_to="other")))
    (pickles / "objects.pickle").write_bytes(pickle.dumps(public_objects()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
