"""A 70B Llama with ZeRO-1 state on thousands of simulated ranks: rank 0's real code, with no data."""

import gc
import itertools
import pickle
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

import shardfmt as sf
from shardfmt.distributed.messages import Round, compress, decode, decompress, encode
from shardfmt.distributed.team import RankContext, Team
from shardfmt.engine.progress import Meter
from shardfmt.engine.write.global_plan import Assignment, WriteResult
from shardfmt.engine.write.local_plan import (
    EncodedLocalPlan,
    LocalPlan,
    Schema,
    TensorSpec,
    ValueSpec,
    encode_local_plan,
)
from shardfmt.engine.write.protocol import COMMIT, PLAN, Destination, PlanCache, PlanRequest, Save
from shardfmt.format.catalogue import Catalogue, FileRecord
from shardfmt.format.manifest import decode_manifest
from shardfmt.layout import Hint
from shardfmt.storage import open_store
from tools.benchmark.measure import Case, Sample, alternate

LAYERS, STAGES, TP = 80, 8, 8
_HIDDEN, _KV, _INNER, _VOCABULARY = 8192, 1024, 28672, 128256
_EMBEDDING = ((_VOCABULARY, _HIDDEN), (sf.Split("tp", 0),))
_NORM = ((_HIDDEN,), ())
_LAYER = {
    "input_layernorm": _NORM,
    "attn.qkv_proj": ((_HIDDEN + 2 * _KV, _HIDDEN), (sf.Split("tp", 0, (_HIDDEN, _KV, _KV), unit=128),)),
    "attn.o_proj": ((_HIDDEN, _HIDDEN), (sf.Split("tp", 1, unit=128),)),
    "post_attention_layernorm": _NORM,
    "mlp.gate_up_proj": ((2 * _INNER, _HIDDEN), (sf.Split("tp", 0, (_INNER, _INNER)),)),
    "mlp.down_proj": ((_HIDDEN, _INNER), (sf.Split("tp", 1),)),
}


def _tensors(stage: int) -> list[tuple[str, str, Any]]:
    """Each name of a stage with its dtype, shape and rules."""
    layers = range(stage * LAYERS // STAGES, (stage + 1) * LAYERS // STAGES)
    parameters = {
        f"model.decoder.{i}.pp_block.{name}.weight": form for i in layers for name, form in _LAYER.items()
    }
    parameters |= {"model.embedding.weight": _EMBEDDING} if stage == 0 else {}
    parameters |= (
        {"model.norm.weight": _NORM, "model.lm_head.weight": _EMBEDDING} if stage == STAGES - 1 else {}
    )
    found = [(f"model/{name}", "BF16", form) for name, form in parameters.items()]
    for name, (shape, rules) in parameters.items():
        flat = (shape, (*rules, sf.Flat("dp", balanced=True)))
        found += [
            (f"optimizer/state/{name}/{key}", "F32", flat) for key in ("exp_avg", "exp_avg_sq", "master")
        ]
        found.append((f"optimizer/state/{name}/step", "F32", ((), ())))
    return found


def _local_plans(mesh: sf.Mesh) -> list[LocalPlan]:
    local_plans, axes = [], tuple(mesh.sizes.items())
    for stage in range(STAGES):
        tensors = _tensors(stage)
        forms = list(dict.fromkeys(form for *_, form in tensors))
        schema = Schema(
            tuple(TensorSpec(name, dtype, forms.index(form)) for name, dtype, form in tensors),
            tuple(Hint(axes, rules) if rules else None for _, rules in forms),
            (ValueSpec("step", "inline"), ValueSpec("rng", "per_rank")),
        )
        for rank in range(stage * mesh.size // STAGES, (stage + 1) * mesh.size // STAGES):
            layouts = tuple(mesh.layout(shape, *rules, rank=rank) for shape, rules in forms)
            local_plans.append(LocalPlan(schema, layouts, axes, rank))
    return local_plans


class _Simulation:
    """Plays the other ranks' messages to rank 0, and counts its time and all bytes both ways."""

    def __init__(self, local_plans: list[LocalPlan]) -> None:
        self._first_requests = [_plan_request(encode_local_plan(plan)) for plan in local_plans]
        self._save = self._new_save()
        self._assignments: list[Assignment] = []
        self.manifest = b""

    def _new_save(self) -> Save:
        destination = Destination(open_store("memory://simulation"))
        save = Save(Team(RankContext(), "save"), destination, PlanCache(), Meter())
        save.begin(b"", lambda _: b"")
        return save

    def _round(
        self, round: Round[Any, Any], messages: list[bytes], answer: Callable[[list[Any]], list[Any]]
    ) -> tuple[Sample, list[Any]]:
        started = time.perf_counter()
        replies = answer([decode(decompress(message), round.message) for message in messages])
        sent = [compress(encode(reply)) for reply in replies[1:]]
        return Sample(time.perf_counter() - started, None, sum(map(len, messages + sent))), replies

    def save(self, first: bool) -> Sample:
        requests = [_plan_request(None)] * len(self._first_requests)
        if first:
            self._save, requests = self._new_save(), self._first_requests
        plan, replies = self._round(PLAN, requests, self._save.answer_plans)
        if first:
            self._assignments = [reply.assignment for reply in replies]
        results = [
            compress(encode(_result(rank, self._assignments[rank], reply.values_to_send)))
            for rank, reply in enumerate(replies)
        ]
        commit, replies = self._round(COMMIT, results, self._save.answer_results)
        self.manifest = replies[0].manifest.text.encode()
        return Sample(plan.seconds + commit.seconds, None, (plan.read or 0) + (commit.read or 0))


def _plan_request(local_plan: EncodedLocalPlan | None) -> bytes:
    return compress(encode(PlanRequest(local_plan, 0, ["0" * 16] * 2, [4, 5000])))


def _result(rank: int, assignment: Assignment, values_to_send: list[int]) -> WriteResult:
    records = [
        FileRecord(820_000_000, 40_000, _hash(rank, index), 25_000, _hash(index, rank), rank)
        for index in range(len(assignment.files))
    ]
    digests = ["".join(_hash(index, 1) for index in check.tensors) for check in assignment.checks]
    return WriteResult(records, digests, dict.fromkeys(values_to_send, 1000))


def _hash(*numbers: int) -> str:
    return f"{hash(numbers) % (1 << 64):016x}"


def planning(ranks: int, repeats: int) -> Case:
    simulation = _Simulation(_local_plans(sf.Mesh(pp=STAGES, dp=ranks // STAGES // TP, tp=TP)))
    simulation.save(first=True)
    samples = alternate({"first save": True, "repeated save": False}, repeats, simulation.save)
    note = f"rank 0's time, and all bytes exchanged; manifest of {len(simulation.manifest) / 1e6:.2f} MB"
    return Case(f"Planning and commit, {ranks:,} simulated ranks", samples, note)


def _dcp_metadata(catalogue: Catalogue) -> bytes:
    """DCP's record of as many chunks. It has no flat ranges, so each tensor is a row cut into that many."""
    tensors, storage = {}, {}
    for name, tensor in catalogue.tensors.items():
        lengths = [piece.layout._numel for piece in tensor.pieces]
        chunks = []
        for index, (piece, start) in enumerate(
            zip(tensor.pieces, itertools.accumulate(lengths, initial=0), strict=False)
        ):
            chunks.append(dcp.ChunkStorageMetadata(torch.Size([start]), torch.Size([lengths[index]])))
            storage[dcp.MetadataIndex(name, [start], index)] = _StorageInfo(
                f"__{piece.rank}_0.distcp", start, lengths[index]
            )
        properties = dcp.TensorProperties(tensor.dtype.to_torch())
        tensors[name] = dcp.TensorStorageMetadata(properties, torch.Size([sum(lengths)]), chunks)
    return pickle.dumps(dcp.Metadata(tensors, storage_data=storage))


def opening(title: str, repeats: int) -> Case:
    mesh = sf.Mesh(pp=STAGES, dp=16, tp=TP)
    simulation = _Simulation(_local_plans(mesh))
    simulation.save(first=True)
    rank, catalogue = 3 * mesh.size // STAGES + 21, decode_manifest(simulation.manifest)
    wanted = {name: mesh.layout(shape, *rules, rank=rank) for name, _, (shape, rules) in _tensors(3)}
    pickled, pieces = (
        _dcp_metadata(catalogue),
        sum(len(tensor.pieces) for tensor in catalogue.tensors.values()),
    )

    def plan() -> set[str]:
        tensors = decode_manifest(simulation.manifest).tensors
        plans = {name: tensors[name].placement.plan(layout) for name, layout in wanted.items()}
        return {tensors[name].pieces[index].file for name, found in plans.items() for index in found.copies}

    def timed(work: Callable[[], object]) -> Sample:
        gc.collect()
        started = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - started
        del result
        return Sample(seconds)

    samples = alternate({"shardfmt": plan, "DCP": partial(pickle.loads, pickled)}, repeats, timed)
    sizes = f"manifest of {len(simulation.manifest) / 1e6:.2f} MB against DCP's {len(pickled) / 1e6:.1f} MB"
    return Case(
        title,
        samples,
        f"{pieces:,} pieces; {sizes}; the rank opens {len(plan())} of {len(catalogue.files):,} files",
    )
