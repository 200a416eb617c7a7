"""Small folders in the layouts of trainers. The tests in `tests/peers/folders` use the real libraries."""

import json

import torch
from safetensors.torch import save_file


def trained(seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def write_trainer(folder, step=5):
    """As transformers' Trainer writes it on two ranks."""
    model, optimizer = trained(step)
    folder.mkdir(parents=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "x"}')
    torch.save(torch.nn.Identity(), folder / "training_args.bin")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    torch.save({"last_epoch": step}, folder / "scheduler.pt")
    for rank in range(2):
        torch.save({"cpu": torch.tensor([rank])}, folder / f"rng_state_{rank}.pth")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder
