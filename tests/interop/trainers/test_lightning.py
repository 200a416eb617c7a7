import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardfmt as sf

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def folder(tmp_path):
    dcp.save({"state_dict": {"w": torch.ones(2)}, "epoch": 1}, checkpoint_id=tmp_path / "a.ckpt")
    torch.save({"global_step": 7, "epoch": 2, "best": torch.tensor(0.5)}, tmp_path / "a.ckpt" / "meta.pt")
    return tmp_path / "a.ckpt"


def test_the_keys_of_meta_join_those_of_dcp(folder):
    checkpoint = sf.open(folder)
    assert dict(checkpoint.values) == {"epoch": 1, "global_step": 7}
    assert (checkpoint.read("best"), checkpoint.read("state_dict/w").tolist()) == (0.5, [1, 1])
    assert [notice.partition(":")[0] for notice in checkpoint.notices] == ["epoch of meta.pt is left behind"]


def test_a_cut_meta_is_damage_but_the_weights_open(folder):
    (folder / "meta.pt").write_bytes(b"PK")
    assert list(sf.open(folder).tensors) == ["state_dict/w"]
    with pytest.raises(sf.DamagedError, match=r"meta\.pt"):
        sf.verify(folder)
