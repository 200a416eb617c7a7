"""A small real training job with a frozen layer, whose every step is remembered as whole tensors."""

import torch

import shardfmt as sf


class Job:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(
            torch.nn.Linear(128, 128).requires_grad_(False), torch.nn.Linear(128, 8)
        )
        self.optimizer = torch.optim.AdamW(self.model[1].parameters())
        self.state = {"model": self.model, "optimizer": self.optimizer, "seed": sf.PerRank(0)}
        self.weights = {}

    def train(self, manager, *steps, **options):
        for step in steps:
            self.model(torch.full((128,), step / 10)).square().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.weights[step] = {name: value.clone() for name, value in self.model.state_dict().items()}
            report = manager.save(step, self.state, attachments={"config.json": b"{}"}, **options)
        return report

    def assert_loads(self, path, step):
        """The checkpoint is sound, and has the weights that this job had at `step`."""
        sf.verify(path)
        sf.load({"model": (other := Job()).model}, path)
        torch.testing.assert_close(dict(other.model.state_dict()), self.weights[step], rtol=0, atol=0)
