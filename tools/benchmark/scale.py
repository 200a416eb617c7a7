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
from shardfmt.engine.board import pack, unpack
from shardfmt.engine.coordinator import Outcome
from shardfmt.engine.meter import Meter
from shardfmt.engine.offers import Offer, Schema, TensorOffer, ValueOffer, encode_offer
from shardfmt.engine.saving import Destination, PlanCache, Save
from shardfmt.engine.team import Seat, Team
from shardfmt.format.catalogue import Catalogue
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


def _offers(mesh: sf.Mesh) -> list[Offer]:
    offers, axes = [], tuple(mesh.sizes.items())
    for stage in range(STAGES):
        tensors = _tensors(stage)
        forms = list(dict.fromkeys(form for *_, form in tensors))
        schema = Schema(
            tuple(TensorOffer(name, dtype, forms.index(form)) for name, dtype, form in tensors),
            tuple(Hint(axes, rules) if rules else None for _, rules in forms),
            (ValueOffer("step", "inline"), ValueOffer("rng", "per_rank")),
        )
        for rank in range(stage * mesh.size // STAGES, (stage + 1) * mesh.size // STAGES):
            layouts = tuple(mesh.layout(shape, *rules, rank=rank) for shape, rules in forms)
            offers.append(Offer(schema, layouts, axes, rank))
    return offers


class _Simulation:
    """Plays the other ranks' messages to rank 0, and counts its time and all bytes both ways."""

    def __init__(self, offers: list[Offer]) -> None:
        self._offers = [pack([encode_offer(offer), 0, ["0" * 16] * 2]) for offer in offers]
        self._cache, self._assignments, self.manifest = PlanCache(), [], b""

    def _round(
        self, messages: list[bytes], answer: Callable[[list[Any]], list[Any]]
    ) -> tuple[Sample, list[bytes]]:
        started = time.perf_counter()
        replies = [pack(reply) for reply in answer([unpack(message) for message in messages])]
        return Sample(time.perf_counter() - started, None, sum(map(len, messages + replies[1:]))), replies

    def save(self, first: bool) -> Sample:
        if first:
            self._cache = PlanCache()
        save = Save(
            Team(Seat(), "save"), Destination(open_store("memory://simulation")), self._cache, Meter()
        )
        save.begin(None, lambda _: None)
        unchanged = [pack([None, 0, ["0" * 16] * 2])] * len(self._offers)
        plan, replies = self._round(self._offers if first else unchanged, save._assign)
        replies = [unpack(reply) for reply in replies]
        if first:
            self._assignments = [assignment for _, assignment, _ in replies]
        outcomes = [
            pack(_outcome(rank, self._assignments[rank], to_send))
            for rank, (*_, to_send) in enumerate(replies)
        ]
        commit, replies = self._round(outcomes, save._conclude)
        self.manifest = unpack(replies[0])[1].encode()
        return Sample(plan.seconds + commit.seconds, None, (plan.read or 0) + (commit.read or 0))


def _outcome(rank: int, assignment: list[Any], to_send: list[int]) -> Outcome:
    files, checks, _ = assignment
    return Outcome(
        [[820_000_000, 40_000, _hash(rank, i), 25_000, _hash(i, rank), rank] for i in range(len(files))],
        ["".join(_hash(index, 1) for index in tensors) for tensors, _ in checks],
        [(index, 1000) for index in to_send],
    )


def _hash(*numbers: int) -> str:
    return f"{hash(numbers) % (1 << 64):016x}"


def planning(ranks: int, repeats: int) -> Case:
    simulation = _Simulation(_offers(sf.Mesh(pp=STAGES, dp=ranks // STAGES // TP, tp=TP)))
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
    simulation = _Simulation(_offers(mesh))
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
