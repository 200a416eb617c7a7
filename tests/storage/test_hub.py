import pickle

import pytest
import torch
from huggingface_hub import HfApi, constants, hf_hub_download, hf_hub_url
from safetensors import safe_open

import shardfmt as sf
from tests.storage.fake_hub import FakeHub
from tests.tensors import assert_same

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "model.layers.7.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def downloaded():
    """The model's weights, as huggingface_hub itself fetches them."""
    try:
        return hf_hub_download(MODEL, "model.safetensors")
    except Exception as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


def test_a_part_of_a_real_model_is_taken_without_the_rest(downloaded, tmp_path):
    sf.reshard(f"hf://{MODEL}", tmp_path, tp=3, only=f"model/{KEY}")
    with safe_open(downloaded, "pt") as weights:
        expected = weights.get_tensor(KEY)
    taken = sf.open(tmp_path)
    assert_same(taken.read(f"model/{KEY}"), expected)
    assert len(taken.tensors[f"model/{KEY}"].pieces) == 3 and "tokenizer.json" in taken.attachments

    one_file = pickle.loads(pickle.dumps(sf.open(f"hf://models/{MODEL}@main/model.safetensors")))
    assert_same(one_file.read(f"model/{KEY}"), expected)


def test_the_hub_is_never_written_to_and_an_absent_folder_is_not_found(downloaded, tmp_path):
    sf.save({"step": 1}, tmp_path)
    with pytest.raises(sf.UsageError, match="can only be read"):
        sf.copy(tmp_path, f"hf://{MODEL}/new")
    for absent in (f"hf://{MODEL}/absent", f"hf://{MODEL}@absent"):
        with pytest.raises(sf.NotFoundError):
            sf.open(absent)


@pytest.fixture
def hub(monkeypatch):
    with FakeHub() as fake:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, fake.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", fake.endpoint)
        assert hf_hub_url("owner/model", "file").startswith(fake.endpoint)
        assert HfApi().endpoint == fake.endpoint
        monkeypatch.setenv("HF_TOKEN", "dummy")
        yield fake


def test_a_reader_stays_at_the_commit_that_it_first_saw(hub):
    first = hub.push(torch.zeros(4))
    opened = sf.open("hf://owner/model")
    hub.push(torch.ones(4))
    assert_same(opened.read("model/weight"), torch.zeros(4))
    assert_same(sf.open(f"hf://owner/model@{first}").read("model/weight"), torch.zeros(4))
    assert_same(sf.open("hf://owner/model").read("model/weight"), torch.ones(4))


def test_a_push_during_the_listing_mixes_no_commits(hub):
    hub.push(torch.zeros(4))
    hub.before_listings = [torch.ones(9)]
    assert_same(sf.open("hf://owner/model").read("model/weight"), torch.ones(9))
    hub.before_listings = [torch.ones(9)] * 100
    with pytest.raises(sf.StorageError, match="keeps changing"):
        sf.open("hf://owner/model")


def test_a_mirror_that_lists_only_the_main_branch(hub):
    hub.push(torch.arange(4.0))
    hub.lists_commits = False
    assert_same(sf.open("hf://owner/model").read("model/weight"), torch.arange(4.0))


@pytest.mark.parametrize("uri", ["hf://", "hf://gpt2", "hf://datasets/a/b", "hf://a/b/../c"])
def test_a_uri_that_names_no_model_is_refused_without_a_request(uri):
    with pytest.raises(sf.UsageError, match="hf://OWNER/MODEL"):
        sf.open(uri)
