"""Loads sparse tensors and tensor subclasses from their parts."""

from functools import partial
from typing import Any

import torch

from shardfmt.format.catalogue import TensorInfo
from shardfmt.format.strict_json import dumps
from shardfmt.format.values import encode_value
from shardfmt.layout.layout import is_whole, whole_layout
from shardfmt.training.load.homes import TensorHome, home_like
from shardfmt.training.load.new_objects import SavedObjects, constant
from shardfmt.training.load.plan import Build
from shardfmt.training.state import subclasses
from shardfmt.training.state.composite import CompositeNode, part_layout, shard_key
from shardfmt.training.state.keys import child_name, key_part
from shardfmt.training.state.local_shard import LocalShard
from shardfmt.training.state.subclasses import DESCRIPTION, SUBCLASS, Description


class CompositeLoader:
    """Fills the parts of a live tensor where they fit, and else builds a new tensor."""

    def __init__(self, objects: SavedObjects, examples: dict[str, torch.Tensor]) -> None:
        self._objects, self._plan, self._saved = objects, objects.plan, objects.saved
        self._examples = examples

    def match(self, node: CompositeNode, name: str, replaceable: bool) -> Build | None:
        """Load into a live tensor. Returns a new one only if it is `replaceable`, and cannot be filled."""
        outer = node.outer
        if (tensor := self._saved.tensor(name)) is not None:
            return self._from_dense(outer, name, tensor, replaceable)
        if not self._objects.is_composite(name):
            self._saved.use_all(name)
            self._plan.missing(name)
            return None
        shape = self._objects.shape_of(name)
        if shape != outer.layout.unsharded_shape:
            if replaceable and not outer.split:
                return self.build(name, TensorHome(whole_layout(shape), outer.tensor.device))
            return self._refuse(
                name, f"saved with the shape {shape}, but wanted as {outer.layout.unsharded_shape}"
            )
        inner = f"{name}/{shard_key(outer.layout)}" if self._objects.is_by_shard(name) else name
        if node.by_shard == (inner != name) and self._fits_in_place(node, inner):
            self._fill_parts(node, inner)
            return None
        if replaceable:
            return self.build(name, home_like(outer), outer.tensor)
        saved_kind, live_kind = _kind(self._objects.description(name)), _kind(node.description)
        if saved_kind != live_kind:
            return self._refuse(name, f"saved as a {saved_kind} tensor, but wanted as a {live_kind} one")
        if build := self.build(name, home_like(outer)._replace(wrap=None), outer.tensor):
            self._plan.actions.append(lambda: subclasses.copy_composite(outer.tensor, build()))
        return None

    def _from_dense(
        self, outer: LocalShard, name: str, tensor: TensorInfo, replaceable: bool
    ) -> Build | None:
        """The live tensor's own `copy_` converts a dense one, as it does in `load_state_dict`."""
        if not replaceable and not self._plan.options.cast:
            kind = type(outer.tensor).__name__ if outer.tensor.layout is torch.strided else "sparse tensor"
            return self._refuse(
                name,
                f"saved as a dense tensor, but wanted as a {kind}; load first, and convert the model then",
            )
        home = home_like(outer)
        if replaceable:
            return constant(self._objects.new_tensor([name], tensor, home, tensor.dtype.to_torch()))
        self._plan.findings.cast.append(name)
        dense = self._objects.new_tensor([name], tensor, home._replace(wrap=None), tensor.dtype.to_torch())
        self._plan.actions.append(partial(subclasses.copy_composite, outer.tensor, dense))
        return None

    def _fits_in_place(self, node: CompositeNode, name: str) -> bool:
        if node.description["kind"] != SUBCLASS or f"{name}/{DESCRIPTION}" not in self._saved.stored:
            return False
        saved = self._objects.description(name)
        parts = {DESCRIPTION, *map(key_part, node.parts)}
        if _kind(saved) != _kind(node.description) or set(self._saved.children(name)) != parts:
            return False
        for attribute, part in node.parts.items():
            full = child_name(name, attribute)
            if isinstance(part, CompositeNode):
                if not self._fits_in_place(part, full):
                    return False
            elif (tensor := self._saved.tensor(full)) is None or tensor.shape != part.layout.unsharded_shape:
                return False
        if "context" not in saved or "context" not in node.description:
            return True
        return dumps(encode_value(saved["context"])) == dumps(encode_value(node.description["context"]))

    def _fill_parts(self, node: CompositeNode, name: str) -> None:
        self._saved.use(f"{name}/{DESCRIPTION}")
        for attribute, part in node.parts.items():
            if isinstance(part, CompositeNode):
                self._fill_parts(part, child_name(name, attribute))
            else:
                self._plan.tensor([child_name(name, attribute)], part)

    def build(self, name: str, home: TensorHome, example: Any = None) -> Build | None:
        """A new tensor from its parts. `example` is a live one that may have its class."""
        if not self._objects.is_by_shard(name):
            local = self._build_local(name, home, example)
        elif not self._saved.has(own := f"{name}/{shard_key(home.layout)}"):
            return self._refuse_reshard(name)
        elif (tensor := self._saved.tensor(own)) is not None:
            local = constant(self._objects.whole_tensor(own, tensor, home.device))
        else:
            local = self._build_local(own, TensorHome(whole_layout(home.layout.shape), home.device), example)
        if local is None:
            return None
        return lambda: home.wrapped(local())

    def _build_local(self, name: str, home: TensorHome, example: Any) -> Build | None:
        description = self._objects.description(name)
        self._saved.use(f"{name}/{DESCRIPTION}")
        by_rows = description.get("by_rows") or ()
        if description.get("kind") not in subclasses.KINDS or not isinstance(by_rows, list | tuple):
            raise self._plan.malformed(name)
        if not is_whole(home.layout) and not by_rows:
            return self._refuse_reshard(name)
        kind: Any = None
        if description["kind"] == SUBCLASS and (kind := self._subclass(name, description, example)) is None:
            return None

        parts: dict[str, Build] = {}
        for part, attribute in self._objects.keys(name).items():
            if part != DESCRIPTION:
                inner = getattr(example, attribute, None) if type(example) is kind else None
                build = self._build_part(f"{name}/{part}", home, attribute in by_rows, inner)
                if build is None:
                    return self._refuse_reshard(name)
                parts[attribute] = build

        def build_local() -> Any:
            tensors = {attribute: build() for attribute, build in parts.items()}
            shape = torch.Size(home.layout.shape)
            if kind is None:
                return subclasses.put_together(description, tensors, shape)
            strides = torch.empty(shape, device="meta").stride()
            return kind.__tensor_unflatten__(tensors, description["context"], shape, strides)

        return build_local

    def _build_part(self, name: str, outer: TensorHome, by_rows: bool, example: Any) -> Build | None:
        if (tensor := self._saved.tensor(name)) is None:
            home = TensorHome(whole_layout(self._objects.shape_of(name)), outer.device)
            return self._build_local(name, home, example)
        layout = part_layout(outer.layout, tensor.shape) if by_rows else whole_layout(tensor.shape)
        if layout is None:
            return None
        home = TensorHome(layout, outer.device)
        return constant(self._objects.new_tensor([name], tensor, home, tensor.dtype.to_torch()))

    def _subclass(self, name: str, description: Description, example: Any) -> type | None:
        """The class to rebuild, which the trainer must have shown or allowed. It also sets the context."""
        class_name = str(description.get("class"))
        if subclasses.class_name(type(example)) != class_name:
            example = self._examples.get(class_name)
        if example is not None:
            live = subclasses.flatten_subclass(example)[1]
            saved = description.get("context", live)
            description["context"] = self._objects.in_live_types(name, saved, live, report_keys=False)
            return type(example)
        kind = subclasses.allowed_subclass(class_name)
        if kind is None:
            self._refuse(
                name,
                f"saved as a {class_name}, and no class is imported for a checkpoint. Import it, and pass it "
                "to torch.serialization.add_safe_globals",
            )
        elif not description.get("plain_context") or "context" not in description:
            self._refuse(
                name,
                f"saved as a {class_name}, which cannot be rebuilt from plain data. Let the object make that "
                "tensor before the load, as an optimizer does in its first step",
            )
            return None
        return kind

    def _refuse(self, name: str, reason: str) -> Build | None:
        self._saved.use_all(name)
        self._plan.problem(name, reason)
        return None

    def _refuse_reshard(self, name: str) -> Build | None:
        return self._refuse(
            name,
            "the parts of this tensor, such as the scales of its blocks, cannot be divided as the state "
            "divides it. Resume on the mesh that saved it, or exclude it",
        )


def _kind(description: Description) -> str:
    return str(description.get("class", description.get("kind")))
