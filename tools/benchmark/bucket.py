"""Loads from an S3 server. The environment names the server, and each function runs on every rank."""

import os
from concurrent.futures import ThreadPoolExecutor

import obstore
import torch.distributed.checkpoint as dcp
from obstore.store import S3Store
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

import shardfmt as sf
from shardfmt.engine.tensors import memory_of
from tools.benchmark.measure import Case, Contender, alternate
from tools.benchmark.models import Model, RankShards

_RANGE_BYTES = 8 << 20
_THREADS = 8


def loads(title: str, model: Model, bucket: str, repeats: int) -> Case:
    shards = RankShards(model)
    explicit = {
        "key": os.environ["AWS_ACCESS_KEY_ID"],
        "secret": os.environ["AWS_SECRET_ACCESS_KEY"],
        "endpoint_url": os.environ["AWS_ENDPOINT_URL"],
        "client_kwargs": {"region_name": os.environ["AWS_REGION"]},
    }
    client, key = S3Store(bucket, client_options={"allow_http": True}), f"raw/{shards.rank}"
    sf.save(shards.state, f"s3://{bucket}/shardfmt")
    dcp.save(shards.state, storage_writer=FsspecWriter(f"s3://{bucket}/dcp", sync_files=False, **explicit))
    obstore.put(client, key, (bytes(memory_of(tensor)) for tensor in shards.locals.values()))
    ranges, offset = [], 0
    for memory in map(memory_of, shards.locals.values()):
        ranges += [
            (offset + at, memory[at : at + _RANGE_BYTES]) for at in range(0, len(memory), _RANGE_BYTES)
        ]
        offset += len(memory)

    def fetch(start: int, target: memoryview) -> int:
        target[:] = obstore.get_range(client, key, start=start, length=len(target))
        return len(target)

    def raw() -> int:
        with ThreadPoolExecutor(_THREADS) as pool:
            return sum(pool.map(fetch, *zip(*ranges, strict=True)))

    runs = {
        "shardfmt": lambda: sf.load(shards.state, f"s3://{bucket}/shardfmt").bytes_read,
        "DCP": lambda: dcp.load(shards.state, storage_reader=FsspecReader(f"s3://{bucket}/dcp", **explicit)),
        "raw": raw,
    }
    samples = alternate(
        {name: Contender(run, shards.clear, shards.check) for name, run in runs.items()}, repeats
    )
    samples["DCP"] = [each._replace(read=None) for each in samples["DCP"]]
    return Case(title, samples, "DCP through s3fs")
