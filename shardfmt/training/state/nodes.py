"""The nodes of a state's tree. A dense tensor's node is its `LocalShard`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from shardfmt.training.state.composite import CompositeNode
from shardfmt.training.state.local_shard import LocalShard
from shardfmt.training.state.modules import ModuleState
from shardfmt.training.state.optimizers import OptimizerView
from shardfmt.training.state.wrappers import MustMatch, PerRank, RankZero


@dataclass(slots=True)
class ValueNode:
    """Anything that is stored whole, as one encoded value."""

    value: Any


@dataclass
class BranchNode:
    """A dict, list, tuple or record whose items have names of their own."""

    container: Any
    children: dict[Any, Node]
    takes_saved_form: bool = False
    """Whether it holds only plain tensors and values, and comes back whole however it has grown."""


@dataclass
class ShardListNode:
    """A ShardedTensor, of which a rank may hold several shards."""

    original: Any
    shards: list[LocalShard]


@dataclass
class ArrayNode:
    """A numpy array that is large enough to be stored as a tensor."""

    array: Any


@dataclass
class LazyNode:
    """A parameter or buffer of a lazy module, which gets its shape from the checkpoint."""

    shard: LocalShard
    """Empty at first. The load replaces its tensor and layout, for the optimizer's sake."""


@dataclass
class ModuleNode:
    parts: list[tuple[ModuleState, dict[str, tuple[str, Node]]]]
    """For each module, the full name and the node for each key of its state dict."""


@dataclass
class StatefulNode:
    """An object with `state_dict` and `load_state_dict`, such as a scheduler or an optimizer."""

    given: Any
    """The object in the state."""
    owner: Any
    """The object whose methods are called, which `given` may wrap."""
    state_dict: Any = None
    state: Node = field(default_factory=lambda: ValueNode(None))
    optimizers: list[Any] = field(default_factory=list)
    """The optimizers that it is or holds."""
    held_objects: list[Any] = field(default_factory=list)
    """All objects with a state dict that it is or holds, except modules."""
    is_optimizer: bool = False
    holds_modules: bool = False


@dataclass
class OptimizerNode:
    """A state dict in torch's form, by position, of an optimizer that is known."""

    extra: Node
    """What it has beside the settings and the state of parameters."""
    view: OptimizerView = field(init=False)
    """Set once all weights of the state are known."""


@dataclass
class RankZeroNode:
    wrapper: RankZero
    inner: Node


Node = (
    LocalShard
    | CompositeNode
    | ShardListNode
    | ArrayNode
    | LazyNode
    | ValueNode
    | BranchNode
    | ModuleNode
    | StatefulNode
    | OptimizerNode
    | RankZeroNode
    | PerRank
    | MustMatch
)
