"""Sizes that do not divide, from the save to an export."""

import pytest
import torch
from safetensors.torch import load_file

import shardfmt as sf
from tests.manager.faults import intercepted
from tests.ranks import run_ranks


@pytest.mark.parametrize(("saved", "loaded"), [(2, 4), (4, 2)])
def test_real_rows_are_exact_and_an_export_has_no_padding(tmp_path, saved, loaded):
    whole = {str(rows): torch.arange(1.0, 2 * rows + 1).view(rows, 2) for rows in (1, 5, 6, 7, 101)}

    def rows_of(tensor, rank, tp, padding):
        each = -(-len(tensor) // tp)
        if len(tensor) == 101:
            tensor = torch.cat([tensor, torch.full(({2: 102, 4: 104}[tp] - 101, 2), padding)])
        return tensor[rank * each : (rank + 1) * each].clone()

    def shards(rank, tp):
        rules = {name: sf.Split("tp", 0, pad_to=1) if name == "101" else sf.Split("tp", 0) for name in whole}
        return {
            name: sf.Shard(rows_of(tensor, rank, tp, -1.0), sf.Mesh(tp=tp).layout(tensor.shape, rules[name]))
            for name, tensor in whole.items()
        }

    def load(rank):
        model = shards(rank, loaded)
        for shard in model.values():
            shard.tensor.fill_(-2)
        sf.load({"model": model}, tmp_path / "a")
        return all(torch.equal(model[n].tensor, rows_of(t, rank, loaded, 0.0)) for n, t in whole.items())

    run_ranks(saved, lambda rank: sf.save({"model": shards(rank, saved)}, tmp_path / "a"))
    assert all(run_ranks(loaded, load))
    sf.export(tmp_path / "a", tmp_path / "w.safetensors", format="safetensors")
    torch.testing.assert_close(load_file(tmp_path / "w.safetensors"), whole, rtol=0, atol=0)


def test_an_export_of_weights_reads_within_its_budget_and_no_moment(tmp_path):
    model = torch.nn.Linear(1025, 2049)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1025)).sum().backward()
    optimizer.step()
    sf.save({"model": model, "optimizer": optimizer}, tmp_path / "a")
    reads = []

    def note(method, url, proceed, args):
        reads.append((url.rpartition("/")[2], sum(map(len, args[1]))))
        return proceed(*args)

    with intercepted(note, ["read_into"]):
        sf.export(tmp_path / "a", tmp_path / "w.safetensors", format="safetensors", max_memory="1MiB")
    files, sizes = zip(*reads, strict=True)
    assert max(sizes) <= 1 << 20 < model.weight.nbytes <= sum(sizes)
    assert not any("optimizer" in file for file in files) and any(tmp_path.glob("a/*/*optimizer*"))
    assert torch.equal(load_file(tmp_path / "w.safetensors")["weight"], model.weight)
