"""Sparse and quantized tensors, and subclasses that say what they are made of."""

import pytest
import torch
from torch import nn

import shardfmt as sf
from tests.tensors import assert_same
from tests.training.objects import Box
from tests.training.small import assert_same_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SPARSE = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr(2),
}


@pytest.mark.parametrize("layout", SPARSE)
def test_a_sparse_tensor_with_another_number_of_entries(tmp_path, layout):
    def build(dense):
        graph = nn.Module()
        graph.register_buffer("edges", SPARSE[layout](dense))
        return {"model": graph, "alone": SPARSE[layout](dense), "box": Box([SPARSE[layout](dense)])}

    dense, state = torch.arange(16.0).view(4, 4).triu(), build(torch.eye(4))
    sf.save(build(dense), tmp_path)
    sf.load(state, tmp_path)
    for tensor in (state["model"].edges, state["alone"], state["box"].state[0]):
        assert tensor.layout == SPARSE[layout](dense).layout
        assert_same(tensor.to_dense(), dense)


def test_the_sparse_momentum_of_an_embedding(tmp_path):
    def run(steps, resume=False):
        torch.manual_seed(0)
        table = nn.Embedding(10, 4, sparse=True)
        state = {"model": table, "optimizer": torch.optim.SGD(table.parameters(), lr=0.1, momentum=0.9)}
        if resume:
            sf.load(state, tmp_path)
        for step in steps:
            table.zero_grad()
            table(torch.tensor([1, step, 1])).square().sum().backward()
            state["optimizer"].step()
        return state

    sf.save(run(range(3)), tmp_path)
    assert_same_weights(run(range(3, 6), resume=True)["model"], run(range(6))["model"])


def test_sparse_indices_that_lie_outside_the_shape_are_refused(tmp_path):
    outside = torch.sparse_coo_tensor([[0, 99]], [1.0, 2.0], (4,), check_invariants=False)
    sf.save({"x": outside}, tmp_path)
    with pytest.raises(sf.CheckpointError, match="size is inconsistent"):
        sf.load({"x": None}, tmp_path)


@pytest.mark.parametrize("own", [1, {"kind": "sparse_coo"}])
def test_a_dict_of_the_users_may_have_the_key_of_a_description(tmp_path, own):
    sf.save({"box": Box({"__tensor__": own, "values": torch.arange(2.0)})}, tmp_path)
    sf.load({"box": (box := Box(None))}, tmp_path)
    assert box.state["__tensor__"] == own and box.state["values"].tolist() == [0, 1]


def test_torchs_own_quantized_modules(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))

    saved, fresh = build(0), build(1)
    sf.save({"model": saved}, tmp_path)
    sf.load({"model": fresh}, tmp_path)
    assert_same(fresh(torch.ones(1, 4)), saved(torch.ones(1, 4)))


class Scaled(torch.Tensor):
    """Stands for `inner * scale`."""

    def __new__(cls, inner, scale):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale):
        self.inner, self.scale = inner, scale

    def __tensor_flatten__(self):
        return ["inner"], self.scale

    @staticmethod
    def __tensor_unflatten__(parts, scale, _size, _stride):
        return Scaled(parts["inner"], scale)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs):
        if function is not torch.ops.aten.copy_.default:
            raise NotImplementedError(function)
        args[0].inner.copy_(args[1].inner)
        args[0].scale = args[1].scale
        return args[0]


@pytest.mark.parametrize("scale", [1.0, 3.0])
def test_a_subclass_keeps_what_its_context_holds(tmp_path, scale):
    sf.save({"x": Scaled(torch.ones(2), 3.0)}, tmp_path)
    sf.load({"x": (live := Scaled(torch.zeros(2), scale))}, tmp_path)
    assert (live.inner.tolist(), live.scale) == ([1, 1], 3.0)
    with pytest.raises(sf.MismatchError, match="x: the state has a tensor here"):
        sf.load({"x": torch.zeros(2)}, tmp_path)


def test_only_a_class_that_the_trainer_allows_is_rebuilt(tmp_path):
    sf.save({"box": Box({"x": Scaled(torch.ones(2), 3.0)})}, tmp_path)
    with pytest.raises(sf.MismatchError, match=r"box/x: saved as a .*Scaled.*add_safe_globals"):
        sf.load({"box": Box({})}, tmp_path)
    with torch.serialization.safe_globals([Scaled]):
        sf.load({"box": (box := Box({}))}, tmp_path)
    assert (box.state["x"].inner.tolist(), box.state["x"].scale) == ([1, 1], 3.0)
