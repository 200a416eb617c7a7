"""Progress and a shard's place, in nanotron's terms."""

import pytest
import torch

import shardfmt as sf


def test_progress_and_metadata_are_read_without_any_data_file(tmp_path):
    stages = [
        sf.DataStageMetadata("warm", 1, 10, 8, {"a": 80}),
        sf.DataStageMetadata("main", 5, 2, 8, {"a": 16}),
    ]
    progress = sf.TrainingMetadata(12, 6, 1, stages, 96)
    sf.save(
        {"w": torch.ones(2), "progress": progress}, tmp_path, metadata={"run": "x"}, mesh=sf.Mesh(dp=1, tp=1)
    )
    fresh = sf.TrainingMetadata()
    sf.load({"progress": fresh}, tmp_path)
    assert fresh == progress
    for file in tmp_path.rglob("*.safetensors"):
        file.unlink()
    metadata = sf.open(tmp_path).metadata
    assert (str(metadata.version), metadata.tp, metadata.dp) == ("1.0", 1, 1)
    assert (metadata.metas, metadata.custom_metas) == (progress, {"run": "x"})


def test_stages_must_add_up(tmp_path):
    with pytest.raises(sf.UsageError, match="consumed 3 samples"):
        sf.TrainingMetadata(4, 1, 0, [sf.DataStageMetadata("a", 1, 3)])
    with pytest.raises(sf.UsageError, match="consumed 5 tokens"):
        sf.TrainingMetadata(3, 1, 0, [sf.DataStageMetadata("a", 1, 3, 1, {"f": 5})], 6)
    progress = sf.TrainingMetadata(3, 1, 0, [sf.DataStageMetadata("a", 1, 3)])
    progress.consumed_train_samples += 1
    with pytest.raises(sf.UsageError, match="progress cannot be stored"):
        sf.save({"progress": progress}, tmp_path)
    sf.save({"progress": sf.TrainingMetadata(7, 2)}, tmp_path)


def test_tensor_metadata_in_nanotron_form():
    text = {
        "version": "1.5",
        "local_global_slices_pairs": "0,2,None|None,None,None#4,6,None|None,None,None;"
        "2,3,None|None,None,None#9,10,2|None,None,None",
        "unsharded_shape": "(12, 3)",
    }
    metadata = sf.TensorMetadata.from_str_dict({**text, "unsharded_shape": "(np.int64(12), 3)"})
    assert metadata.unsharded_shape == (12, 3)
    assert metadata.local_global_slices_pairs[1] == sf.SlicesPair(
        (slice(2, 3), slice(None)), (slice(9, 10, 2), slice(None))
    )
    assert metadata.to_str_dict() == text
    for bad in (
        {},
        {**text, "unsharded_shape": "__import__('os')"},
        {**text, "local_global_slices_pairs": "1,2"},
    ):
        with pytest.raises(sf.UsageError):
            sf.TensorMetadata.from_str_dict(bad)
