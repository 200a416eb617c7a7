"""Writes DeepSpeed's files with `torch.cat`, `pad` and `chunk`, from whole tensors."""

import torch
from torch.nn.functional import pad

from tests.interop.reassembly.checks import trained

SHAPES = {"gain": (), "embed.weight": (13, 6), "up.weight": (10, 6), "up.bias": (10,), "down.weight": (6, 10)}
GROUPS = [["up.weight", "embed.weight", "down.weight"], ["up.bias"], ["gain"]]
MOMENTS = ("exp_avg", "exp_avg_sq")
TP_RULES = {
    "tp_replicated_parameter_patterns": [r"^gain$", r"embed\..*"],
    "parameter_with_row_parallelism_patterns": [r"\w+n.weight"],
    "parameter_with_2_sub_params_cat_dim_0": [r"^up\.weight$"],
}


def state(dtype=torch.bfloat16, seed=0, shapes=SHAPES):
    """A trained model with a frozen weight, a buffer and a tied head."""
    expected = trained(shapes, dtype, seed)
    expected["model/frozen"] = torch.arange(7).to(dtype)
    expected["model/count"] = torch.tensor([1 << 40])
    expected["model/head.weight"] = expected["model/embed.weight"]
    return expected


def shard(name, whole, tp, rank):
    """As `TP_RULES` says. The bias has no rule, and so is split by rows."""
    if name == "up.weight":
        return torch.cat([half.tensor_split(tp)[rank] for half in whole.chunk(2)])
    dim = {"up.bias": 0, "down.weight": 1}.get(name)
    return whole if dim is None else whole.tensor_split(tp, dim)[rank].clone()


def partition(tensors, stage, dp, rank, gap=0):
    """One rank's flat tensor, and how many of its elements are not padding at the end."""
    flats = [tensor.flatten() for tensor in tensors]
    if stage == 3:
        part = torch.cat([pad(flat, (0, -len(flat) % dp)).chunk(dp)[rank] for flat in flats])
        return part, len(part)
    joined = torch.cat([pad(flat, (0, gap)) for flat in flats])
    part = pad(joined, (0, -len(joined) % (2 * dp))).chunk(dp)[rank].clone()
    return part, min(max(len(joined) - rank * len(part), 0), len(part))


def write(folder, expected, stage, dp, tp=1, steps=3, gap=0, groups=GROUPS, **model_keys):
    folder.mkdir(parents=True)
    for tp_rank in range(tp):

        def local(name, key=None, tp_rank=tp_rank):
            whole = expected[f"optimizer/state/{name}/{key}" if key else f"model/{name}"]
            return shard(name, whole, tp, tp_rank)

        names = [name.removeprefix("model/") for name in expected if name.startswith("model/")]
        for rank in range(dp):
            module = {name: local(name) for name in names}
            frozen = module["frozen"]
            if stage == 3:
                module |= {name: torch.empty(0, dtype=frozen.dtype) for name in names if name != "count"}
                frozen = partition([frozen], stage, dp, rank)[0]
            model = {
                "module": module,
                "buffer_names": ["count"],
                "param_shapes": [{name: local(name).shape for name in group} for group in groups],
                "frozen_param_shapes": {"frozen": torch.Size([7])},
                "frozen_param_fragments": {"frozen": frozen},
                "shared_params": {"head.weight": "embed.weight"} if rank == tp_rank == 0 else {},
                "lr_scheduler": {"last_epoch": steps, "base_lrs": [0.1, 0.2, 0.3]},
                "global_steps": steps,
                "global_samples": 8 * steps,
                "dp_world_size": dp,
                "mp_world_size": tp,
                "ds_config": {"zero_optimization": {"stage": stage}},
                "ds_version": "0.14.4+abc",
                "universal_checkpoint_info": TP_RULES,
                **model_keys,
            }
            if stage == 3:
                torch.save(model, folder / f"zero_pp_rank_{rank}_mp_rank_{tp_rank:02}_model_states.pt")
            elif rank == 0:
                torch.save(model, folder / f"mp_rank_{tp_rank:02}_model_states.pt")
            optimizer = _optimizer(local, stage, dp, rank, steps, gap, groups)
            torch.save(
                {"optimizer_state_dict": optimizer, "ds_version": "0.14.4"},
                optimizer_file(folder, rank, tp_rank),
            )
    return folder


def optimizer_file(folder, rank, tp_rank=0):
    return folder / f"zero_pp_rank_{rank}_mp_rank_{tp_rank:02}_optim_states.pt"


def _optimizer(local, stage, dp, rank, steps, gap, groups):
    masters, inner = [], {"state": {}, "param_groups": []}
    for index, group in enumerate(groups):
        flat, real = partition([local(name, "master") for name in group], stage, dp, rank, gap)
        masters.append(flat[:real])
        moments = {key: partition([local(n, key) for n in group], stage, dp, rank, gap)[0] for key in MOMENTS}
        inner["state"][index] = {"step": torch.tensor(float(steps)), **moments}
        inner["param_groups"].append({"lr": 0.1 * (index + 1), "betas": (0.9, 0.95), "params": [index]})
    if stage == 3:
        return {"fp32_flat_groups": masters, "optimizer_state_dict": inner, "partition_count": dp}
    return {
        "single_partition_of_fp32_groups": masters,
        "base_optimizer_state": inner,
        "partition_count": [dp] * len(groups),
        "param_alignment_paddings": [[gap] * len(group) for group in groups],
        "overflow": False,
    }
