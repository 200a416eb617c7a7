"""Costs that must not grow, measured by counting rather than by a clock."""

import gc
import sys

import pytest
import torch
import torch.distributed as dist

import shardfmt as sf
from shardfmt.engine.write.global_plan import GlobalPlan, WriteResult
from shardfmt.engine.write.local_plan import LocalPlan, Schema, TensorSpec
from shardfmt.format.catalogue import FileRecord
from shardfmt.format.manifest import decode_manifest
from shardfmt.layout import Hint
from tests.ranks import run_ranks

pytestmark = pytest.mark.slow

SHAPE = (1024, 1024)
RULES = {"model/w": (sf.Split("tp", 0),), "optimizer/m": (sf.Split("tp", 0), sf.Flat("dp"))}


def lines_run(work):
    count, previous = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        result = work()
    finally:
        sys.settrace(previous)
    return count, result


def plan_and_commit(ranks):
    """The lines that rank 0 runs to make the manifest, and the files that the last rank opens to resume."""
    mesh = sf.Mesh(dp=ranks // 8, tp=8)
    axes = tuple(mesh.sizes.items())
    schema = Schema(
        tuple(TensorSpec(name, "F32", slot) for slot, name in enumerate(RULES)),
        tuple(Hint(axes, rules) for rules in RULES.values()),
    )
    offers = [
        LocalPlan(
            schema, tuple(mesh.layout(SHAPE, *rules, rank=rank) for rules in RULES.values()), axes, rank
        )
        for rank in range(ranks)
    ]

    def lead():
        coordinator = GlobalPlan(offers, [0] * ranks)
        outcomes = [
            WriteResult(
                [FileRecord(1 << 20, 64, "0" * 16, 8, "0" * 16, rank)] * len(files),
                ["0" * 16] * len(checks),
                {},
            )
            for rank, (files, checks, _) in enumerate(coordinator.assignments)
        ]
        coordinator.compare_replicas(outcomes)
        return coordinator.manifests(outcomes, "0" * 16, None, None)[0].text.encode()

    lines, manifest = lines_run(lead)
    tensors = decode_manifest(manifest).tensors
    return lines, {
        tensors[name].pieces[index].file
        for name, layout in zip(RULES, offers[-1].layouts, strict=True)
        for index in tensors[name].placement.plan(layout).copies
    }


def test_planning_grows_linearly_with_the_ranks_and_a_resume_opens_few_files():
    per_rank = []
    for ranks in (256, 1024, 8192):
        lines, files = plan_and_commit(ranks)
        per_rank.append(lines / ranks)
        assert len(files) == len(RULES)
    assert max(per_rank) < 1.5 * per_rank[0]


def test_fifty_saves_leave_no_objects_or_keys_behind(tmp_path):
    def work(rank):
        layout = sf.Mesh(dp=2).layout((200,), sf.Split("dp", 0))
        manager = sf.CheckpointManager(tmp_path, keep_last=1, asynchronous=True)
        counts = []
        for steps in (range(10), range(10, 60)):
            for step in steps:
                manager.save(step, {"w": sf.Shard(torch.full((100,), step), layout)})
            manager.wait()
            dist.barrier()
            gc.collect()
            counts.append((len(gc.get_objects()), dist.group.WORLD.get_group_store().num_keys()))
        return [after - before for before, after in zip(*counts, strict=True)]

    for objects, keys in run_ranks(2, work):
        assert objects < 50 and keys < 25
