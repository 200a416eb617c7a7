"""`reshard --format dcp`, with stock DCP as the judge."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import shardfmt as sf
from shardfmt.format.dtypes import BY_CODE
from tests.dcp_training import App, assert_same_facts, plain_state
from tests.interop.hf_models import contents, write_hf
from tests.ranks import run_ranks
from tests.tensors import assert_same, random_tensor

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def _save_and_convert(rank, root):
    app = App(seed=0).train(2)
    sf.save({"app": app.objects()}, root / "ours")
    dcp.save({"app": app}, checkpoint_id=root / "stock")
    sf.reshard(root / "ours", root / "converted", format="dcp", group=dist.group.WORLD)
    saved = app.facts()
    resumed = App(seed=1)
    dcp.load({"app": resumed}, checkpoint_id=root / "converted")
    assert_same_facts(resumed.train(2).facts(), app.train(2).facts())
    return saved


def _load(rank, path):
    app = App(seed=1)
    dcp.load({"app": app}, checkpoint_id=path)
    return app.facts()


def test_stock_dcp_resumes_a_sharded_run_on_any_number_of_ranks(tmp_path):
    saved = run_ranks(2, _save_and_convert, tmp_path)[0]
    assert_same_facts(run_ranks(3, _load, tmp_path / "converted")[0], saved)
    ours, stock = (dcp.FileSystemReader(tmp_path / name).read_metadata() for name in ("converted", "stock"))
    assert ours.planner_data == stock.planner_data
    key = "app.optim.state.0.weight.exp_avg"
    assert ours.state_dict_metadata[key].chunks == stock.state_dict_metadata[key].chunks
    sf.verify(tmp_path / "converted")
    assert sf.diff(tmp_path / "converted", tmp_path / "stock").equal


def test_plain_values_load_as_from_dcps_own_folder(tmp_path):
    dcp.save(plain_state(3), checkpoint_id=tmp_path / "stock")
    sf.save(plain_state(3), tmp_path / "ours")
    sf.reshard(tmp_path / "ours", tmp_path / "converted", format="dcp")
    expected, actual = plain_state(1), plain_state(1)
    dcp.load(expected, checkpoint_id=tmp_path / "stock")
    dcp.load(actual, checkpoint_id=tmp_path / "converted")
    assert repr(actual) == repr(expected)
    assert sf.diff(tmp_path / "converted", tmp_path / "stock").equal


def test_every_dtype_and_shape_and_split_arrives(tmp_path):
    model = {dtype.name: random_tensor((3, 2), dtype.to_torch()) for dtype in BY_CODE.values()}
    model |= {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3), "fused": random_tensor((1000, 301))}
    model["tied"] = model["fused"]
    sf.save({"model": model}, tmp_path / "ours")
    (tmp_path / "plan").write_text('"fused" = { dim = 0, chunks = [600, 400], pad_to = 64 }')
    sf.reshard(
        tmp_path / "ours", tmp_path / "dcp", format="DCP", tp=3, plan=tmp_path / "plan", max_memory="1MiB"
    )
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "all.pt")
    loaded = torch.load(tmp_path / "all.pt")["model"]
    assert loaded.keys() == model.keys()
    for name, tensor in model.items():
        assert_same(loaded[name], tensor, name)


def test_what_dcp_has_no_place_for_is_kept_another_way_or_named(tmp_path):
    files = {"config.json": b"{}", "../escape": b""}
    sf.save({"own": sf.PerRank(5)}, tmp_path / "ours", metadata={"run": "a"}, attachments=files)
    notices = sf.reshard(tmp_path / "ours", tmp_path / "dcp", format="dcp").notices
    state = {"own": {"rank_0": 0}, "metadata": {"run": ""}}
    dcp.load(state, checkpoint_id=tmp_path / "dcp")
    assert state == {"own": {"rank_0": 5}, "metadata": {"run": "a"}}
    assert contents(tmp_path / "dcp").keys() == {".metadata", "__0_0.distcp", "config.json"}
    assert "own is now a dict" in notices[0] and "../escape" in notices[1]


def test_keys_that_dcp_could_not_tell_apart_are_refused(tmp_path):
    sf.save({"a": {"b": torch.ones(1)}, "a.b": torch.zeros(1)}, tmp_path / "ours")
    with pytest.raises(sf.UsageError, match=r"DCP key a\.b"):
        sf.reshard(tmp_path / "ours", tmp_path / "dcp", format="dcp")


def test_no_other_checkpoint_is_overwritten(tmp_path):
    write_hf(tmp_path / "hf")
    dcp.save({"step": 1}, checkpoint_id=tmp_path / "taken")
    before = contents(tmp_path / "taken")
    with pytest.raises(sf.ExistsError):
        sf.reshard(tmp_path / "hf", tmp_path / "taken", format="dcp", overwrite=True)
    assert contents(tmp_path / "taken") == before


def test_a_config_that_is_written_to_the_folder_is_read_from_it(tmp_path):
    sf.save({"w": torch.ones(2)}, tmp_path / "ours", attachments={"config.json": b"{}"})
    sf.reshard(tmp_path / "ours", tmp_path / "dcp", format="dcp")
    checkpoint = sf.open(tmp_path / "dcp")
    assert dict(checkpoint.attachments) == {"config.json": b"{}"} and not checkpoint.notices
