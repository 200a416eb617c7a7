"""The drop-in for DCP, with stock DCP as the judge."""

import inspect
import io
from concurrent.futures import Future

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType

import shardfmt as sf
from shardfmt.integrations import dcp
from tests.dcp_training import App, assert_same_facts, plain_state
from tests.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
newest_dcp = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="older versions of DCP have fewer arguments"
)


@newest_dcp
@pytest.mark.parametrize("name", ["save", "async_save", "load", "save_state_dict", "load_state_dict"])
def test_the_signatures_are_dcps(name):
    def parameters(module):
        listed = inspect.signature(getattr(module, name)).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in listed]

    assert parameters(dcp) == parameters(stock)


def _save_in_every_way(rank, root):
    app = App(seed=0).train(2)
    expected = stock.save({"app": app}, checkpoint_id=root / "stock")
    results = [dcp.save({"app": app}, checkpoint_id=root / "ours")]
    sf.save({"app": app.objects()}, root / "objects")
    future = dcp.async_save({"app": app}, checkpoint_id=root / "async", process_group=dist.group.WORLD)
    saved = app.facts()
    unbroken = app.train(2).facts()
    results.append(future.result())
    for result in results:
        assert isinstance(result, stock.Metadata) and result.planner_data == expected.planner_data
        for key, item in expected.state_dict_metadata.items():
            assert getattr(result.state_dict_metadata[key], "size", None) == getattr(item, "size", None)
    resumed = App(seed=1)
    dcp.load({"app": resumed}, checkpoint_id=root / "async")
    assert_same_facts(resumed.train(2).facts(), unbroken)
    dcp.save({"rank": rank}, checkpoint_id=root / f"alone-{rank}", no_dist=True)
    return saved


def _load_in_every_way(rank, root, saved):
    for folder in ("stock", "ours", "async", "objects"):
        app = App(seed=1)
        dcp.load({"app": app}, checkpoint_id=root / folder)
        assert_same_facts(app.facts(), saved)
        app = App(seed=2)
        stock.load({"app": app}, storage_reader=dcp.StorageReader(root / folder))
        assert_same_facts(app.facts(), saved)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="older torch cannot train under FSDP2 on a CPU")
def test_a_sharded_run_moves_over_and_back_on_another_number_of_ranks(tmp_path):
    saved = run_ranks(2, _save_in_every_way, tmp_path)[0]
    assert sf.open(tmp_path / "ours").format == "shardfmt"
    assert sf.open(tmp_path / "alone-1").values["rank"] == 1
    run_ranks(3, _load_in_every_way, tmp_path, saved)


@pytest.mark.parametrize("writer", [stock, dcp])
def test_a_load_fills_the_callers_own_containers(tmp_path, writer):
    saved = plain_state(3)
    saved["progress"]["unwanted"] = saved["unwanted"] = 1
    writer.save(saved, checkpoint_id=tmp_path)
    state = plain_state(1)
    weight, progress, group = state["model"]["w"], state["progress"], state["groups"][0]
    assert dcp.load(state, checkpoint_id=tmp_path) is None
    assert repr(state) == repr(plain_state(3))
    assert (weight.tolist(), progress["step"], group["lr"]) == ([3, 3], 3, 3)


def test_stock_dcp_reads_plain_values_as_it_would_its_own(tmp_path):
    theirs = stock.save(plain_state(3), checkpoint_id=tmp_path / "stock")
    ours = dcp.save(plain_state(3), checkpoint_id=tmp_path / "ours")
    kinds = [{key: type(item) for key, item in each.state_dict_metadata.items()} for each in (ours, theirs)]
    assert kinds[0] == kinds[1]
    expected, actual = plain_state(1), plain_state(1)
    stock.load(expected, checkpoint_id=tmp_path / "stock")
    stock.load(actual, storage_reader=dcp.StorageReader(tmp_path / "ours"))
    assert repr(actual) == repr(expected)


def test_missing_keys_and_other_dtypes_are_treated_as_dcp_treats_them(tmp_path):
    dcp.save({"w": torch.tensor([1.5]), "progress": {"step": 3}}, checkpoint_id=tmp_path)
    for state in ({"new": torch.zeros(1)}, {"progress": {"step": 0, "new": 0}}):
        with pytest.raises(sf.MismatchError, match="new"):
            dcp.load(state, checkpoint_id=tmp_path)
    state = {"w": torch.zeros(1).half(), "new": 7, "progress": {"step": 0, "new": 8}}
    planner = stock.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, storage_reader=stock.FileSystemReader(tmp_path), planner=planner)
    assert state == {"w": torch.tensor([1.5]).half(), "new": 7, "progress": {"step": 3, "new": 8}}


def test_a_load_planner_of_the_users_is_run(tmp_path):
    class Doubling(stock.DefaultLoadPlanner):
        def commit_tensor(self, read_item, tensor):
            tensor.mul_(2)

    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path)
    state = {"w": torch.zeros(2)}
    dcp.load(state, checkpoint_id=tmp_path, planner=Doubling())
    assert state["w"].tolist() == [2, 2]


def test_overwriting_follows_the_writer_and_leaves_no_old_state_for_stock_dcp(tmp_path):
    stock.save({"step": 1}, checkpoint_id=tmp_path)
    careful = dcp.FileSystemWriter(tmp_path, overwrite=False, thread_count=4)
    with pytest.raises(sf.ExistsError):
        dcp.save({"step": 2}, storage_writer=careful)
    assert sf.open(tmp_path).values["step"] == 1
    dcp.save({"step": 3}, storage_writer=dcp.FileSystemWriter(tmp_path))
    assert not (tmp_path / ".metadata").exists() and not list(tmp_path.glob("*.distcp"))
    failing = dcp.async_save({"step": 4}, storage_writer=careful)
    assert isinstance(failing, Future) and isinstance(failing.exception(), sf.ExistsError)
    assert sf.open(tmp_path).values["step"] == 3


@newest_dcp
def test_what_cannot_be_honoured_is_refused(tmp_path):
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    class Planner(stock.DefaultSavePlanner):
        pass

    path = tmp_path / "refused"
    refused = [
        ({"planner": Planner()}, "Planner"),
        ({"planner": stock.DefaultSavePlanner(flatten_state_dict=False)}, "planner"),
        ({"use_collectives": False}, "use_collectives"),
        ({"storage_writer": stock.HuggingFaceStorageWriter(str(path))}, "HuggingFaceStorageWriter"),
        ({"storage_writer": dcp.FileSystemWriter(path, single_file_per_rank=False)}, "single_file_per_rank"),
        (
            {
                "storage_writer": dcp.FileSystemWriter(
                    path, serialization_format=SerializationFormat.SAFETENSORS
                )
            },
            "serialization_format",
        ),
        ({"checkpoint_id": None}, "checkpoint_id"),
    ]
    refused_in_the_background = [
        ({"async_checkpointer_type": AsyncCheckpointerType.PROCESS}, "async_checkpointer_type"),
        ({"async_stager": BlockingAsyncStager()}, "async_stager"),
    ]
    for function, cases in ((dcp.save, refused), (dcp.async_save, refused + refused_in_the_background)):
        for options, message in cases:
            with pytest.raises(sf.UsageError, match=message):
                function({"step": 1}, **{"checkpoint_id": path, **options})
    assert not path.exists()


def _save_what_differs(rank, root):
    model = torch.nn.BatchNorm1d(2)
    model(torch.tensor([[0.0, 0.0], [2.0, 2.0]]) * (1 + rank))
    state = {"model": model.state_dict(), "loss": float(rank), "log": [rank] * 40_000}
    with pytest.warns(
        sf.CheckpointWarning, match=r"model/running_mean.*log, loss|model/running_mean.*loss, log"
    ):
        dcp.save(state, checkpoint_id=root / "ddp")
    with pytest.raises(sf.MismatchError, match="give it a layout"):
        dcp.async_save({"shard": torch.full((2, 2), rank)}, checkpoint_id=root / "tp").result()


def test_ranks_may_differ_in_statistics_as_under_dcp_but_not_in_weights(tmp_path):
    run_ranks(2, _save_what_differs, tmp_path)
    saved = sf.open(tmp_path / "ddp")
    assert (saved.values["loss"], set(saved.values["log"])) == (0, {0})
    assert saved.read("model/running_mean").tolist() in (pytest.approx([0.1, 0.1]), pytest.approx([0.2, 0.2]))


def stepped(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2)).square().sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("with_model", [True, False])
def test_an_optimizer_that_is_given_as_it_is_keeps_dcps_keys(tmp_path, with_model):
    def state(seed):
        model, optimizer = stepped(seed)
        return {"optim": optimizer, "model": model if with_model else model.state_dict()}

    ours = dcp.save(state(0), checkpoint_id=tmp_path / "ours")
    assert ours.planner_data == stock.save(state(0), checkpoint_id=tmp_path / "stock").planner_data
    for load, folder in ((dcp.load, "ours"), (dcp.load, "stock"), (stock.load, "ours")):
        loaded = state(1)
        optimizer = loaded["optim"]
        load(loaded, storage_reader=dcp.StorageReader(tmp_path / folder))
        assert loaded["optim"] is optimizer
        torch.testing.assert_close(optimizer.state_dict(), stepped(0)[1].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("writer", [stock, dcp])
def test_dotted_and_nested_keys_are_the_same_and_meta_tensors_become_real(tmp_path, writer):
    model, _ = stepped(0)
    writer.save(
        {"net.weight": model.weight, "net.bias": model.bias, "a/b": {"c": model.bias + 1}},
        checkpoint_id=tmp_path,
    )
    state = {"net": stepped(1)[0], "a/b.c": torch.zeros(2)}
    dcp.load(state, checkpoint_id=tmp_path)
    assert torch.equal(state["net"].weight, model.weight) and torch.equal(state["a/b.c"], model.bias + 1)
    run_ranks(1, _load_into_meta, tmp_path, model.bias.detach())


def _load_into_meta(rank, path, expected):
    state = {"net": {"bias": torch.empty(2, device="meta")}}
    dcp.load(state, checkpoint_id=path)
    assert torch.equal(state["net"]["bias"], expected)


@pytest.mark.parametrize("writer", [stock, dcp])
def test_keys_with_dots_fill_nested_dicts_at_any_depth(tmp_path, writer):
    writer.save({"model": {"head.weight": torch.ones(2)}}, checkpoint_id=tmp_path)
    weight = torch.zeros(2)
    dcp.load({"model": {"head": {"weight": weight}}}, checkpoint_id=tmp_path)
    assert weight.tolist() == [1, 1]


class TrainState:
    """Wraps what it serializes by itself in a BytesIO, as trainers on DCP do."""

    def __init__(self, log):
        self.log = log

    def state_dict(self):
        return {"step": torch.tensor(1), "log": io.BytesIO(self.log)}

    def load_state_dict(self, state):
        self.log = state["log"].read()


@pytest.mark.parametrize("writer", [stock, dcp])
def test_a_bytesio_comes_back_as_one(tmp_path, writer):
    writer.save({"train_state": TrainState(b"saved")}, checkpoint_id=tmp_path)
    train_state = TrainState(b"")
    dcp.load({"train_state": train_state}, checkpoint_id=tmp_path)
    assert train_state.log == b"saved"


def test_other_names_are_dcps_own_and_its_except_clause_still_catches(tmp_path):
    assert [name for name in dir(stock) if not name.startswith("_") and not hasattr(dcp, name)] == []
    assert dcp.TensorStorageMetadata is stock.TensorStorageMetadata

    class Planner(dcp.DefaultLoadPlanner):
        """Stock DCP runs a load with this."""

    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path)
    for planner in (None, Planner()):
        with pytest.raises(dcp.CheckpointException):
            dcp.load({"absent": torch.ones(2)}, checkpoint_id=tmp_path, planner=planner)


def _resume_fsdp1_with_the_older_calls(rank, folder):
    def start(seed):
        torch.manual_seed(seed)
        model = FSDP(torch.nn.Linear(5, 7), device_id=torch.device("cpu"))
        FSDP.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
        return model, torch.optim.AdamW(model.parameters(), lr=0.1 + seed)

    def step(model, optimizer):
        model(torch.ones(2, 5)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return next(model.parameters()).tolist()

    model, optimizer = start(0)
    step(model, optimizer)
    state = {"model": model.state_dict(), "optim": FSDP.optim_state_dict(model, optimizer)}
    dcp.save_state_dict(state, dcp.FileSystemWriter(folder))
    unbroken = step(model, optimizer)

    model, optimizer = start(1)
    weights = model.state_dict()
    dcp.load_state_dict({"model": weights}, dcp.FileSystemReader(folder))
    model.load_state_dict(weights)
    loaded = dcp.load_sharded_optimizer_state_dict(weights, "optim", dcp.FileSystemReader(folder))
    optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, loaded["optim"]))
    assert step(model, optimizer) == unbroken


@newest_dcp
def test_an_fsdp1_recipe_resumes_with_the_older_calls(tmp_path):
    run_ranks(2, _resume_fsdp1_with_the_older_calls, tmp_path)
    assert sf.open(tmp_path).format == "shardfmt"


def test_an_error_names_dcps_own_way_to_load_a_part(tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path)
    with pytest.raises(sf.MismatchError, match="allow_partial_load=True"):
        dcp.load({"absent": torch.ones(2)}, checkpoint_id=tmp_path)
