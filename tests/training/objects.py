"""Small objects with `state_dict` and `load_state_dict`, as trainers write them."""

from torch import optim
from torch.distributed.checkpoint import state_dict as recipe


class Box:
    """Its state dict is whatever it holds."""

    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class AppState:
    """DCP's recipe for a model and its optimizer."""

    def __init__(self, model, optimizer, flat=False):
        self.model, self.optimizer = model, optimizer
        self.options = recipe.StateDictOptions(flatten_optimizer_state_dict=flat)

    def state_dict(self):
        model, optimizer = recipe.get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state):
        recipe.set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=self.options,
        )


class Signs(optim.Optimizer):
    """A custom class with a plain counter, a list of tensors, state of its own, and perhaps masters."""

    def __init__(self, parameters, masters=False):
        super().__init__(parameters, {"lr": 0.1})
        self.masters, self.calls = masters, 0

    def step(self):
        self.calls += 1
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["step"] = state.get("step", 0) + 1
            state["history"] = [*state.get("history", []), weight.grad.sum(0)]
            change = sum(state["history"]).sign() / (state["step"] + 2 * self.calls)
            if self.masters:
                weight.data.copy_(state.setdefault("master", weight.data.double()).sub_(change.double() / 7))
            else:
                weight.data.sub_(change)

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.calls = state["calls"]
