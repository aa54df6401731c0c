"""Takes the state out of a program's objects, and puts it back.

The tensors go under the flat keys that torch.distributed.checkpoint would give them. Everything else stays in the
rank's own `skeleton`: the objects' state with a placeholder for each such tensor.
"""

import copy
import ctypes
import dataclasses
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from tlcoord._state import ddp_buckets

Path = tuple[str | int, ...]
# Below this size, a tensor that is no parameter or optimizer state is each rank's own, such as BatchNorm's statistics.
_MOST_OWN_BYTES = 1 << 16
_GRADIENTS = "tlcoord_gradients"


class Placeholder(NamedTuple):
    key: str
    is_distributed: bool


def is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh") or hasattr(tensor, "local_shards")


def memory_of(tensor: Any) -> memoryview:
    """Of a contiguous tensor on the CPU, which the caller must keep."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _key_of(path: Path) -> str:
    return ".".join(map(str, path)).replace("._orig_mod.", ".")


def _unwrapped(value: Any) -> Any:
    """So that the keys do not depend on DDP or torch.compile."""
    while isinstance(value, torch.nn.Module):
        if isinstance(value, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
            value = value.module
        elif "_orig_mod" in value._modules:
            value = value._orig_mod
        else:
            break
    return value


def _map_leaves(value: Any, path: Path, convert: Callable[[Path, Any], Any]) -> Any:
    """A leaf is a tensor, or anything but a dict that has no tensor in it, as for torch.distributed.checkpoint."""
    if isinstance(value, dict):
        mapped = copy.copy(value)  # with its type, and a state_dict's _metadata
        for name, each in value.items():
            mapped[name] = _map_leaves(each, (*path, name), convert)
        return mapped
    if type(value) in (list, tuple) and _has_structure(value):
        return type(value)(_map_leaves(each, (*path, index), convert) for index, each in enumerate(value))
    return convert(path, value)


def _has_structure(items: Any) -> bool:
    return any(
        isinstance(each, dict | torch.Tensor | Placeholder) or type(each) in (list, tuple) and _has_structure(each)
        for each in items
    )


@dataclasses.dataclass
class Contents:
    tensors: dict[str, Any] = dataclasses.field(default_factory=dict)
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)  # a tied weight's key, to the one in `tensors`
    values: dict[str, Any] = dataclasses.field(default_factory=dict)  # the other leaves, for PyTorch's own readers
    paths: dict[str, Path] = dataclasses.field(default_factory=dict)  # of every key
    in_skeleton: set[str] = dataclasses.field(default_factory=set)  # tensors of which it has this rank's copy
    may_differ: set[str] = dataclasses.field(default_factory=set)  # larger ones that ranks need not agree on
    skeleton: dict[str, Any] = dataclasses.field(default_factory=dict)


def random_state() -> dict[str, Any]:
    state = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state()
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        import numpy

        numpy.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


class Objects:
    """What was given to State, by name."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(
                    f"State({name}=...) got a {type(value).__name__}, which lacks state_dict() or load_state_dict(); "
                    "put its value in an object that has both"
                )
            if type(value).__name__ == "ZeroRedundancyOptimizer":
                raise TypeError(f"State({name}=...) does not support ZeroRedundancyOptimizer; shard with FSDP2 instead")
        self._wrapped = dict(objects)
        self._gradients: dict[Any, Any] = {}  # by parameter, between the two halves of a load
        self._objects = {name: _unwrapped(value) for name, value in objects.items()}

    def capture(self, with_gradients: bool) -> Contents:
        contents = Contents()
        keys_by_memory: dict[tuple[Any, ...], str] = {}
        buffers: set[str] = set()

        def take(path: Path, value: Any) -> Any:
            key = _key_of(path)
            contents.paths[key] = path
            if not isinstance(value, torch.Tensor):
                contents.values[key] = value
                return value
            value = value.detach()
            if is_distributed(value):
                contents.tensors[key] = value
                return Placeholder(key, True)
            first = keys_by_memory.setdefault((value.data_ptr(), value.shape, value.stride(), value.dtype), key)
            if first == key:
                contents.tensors[key] = value
            else:
                contents.aliases[key] = first
            is_weight = isinstance(self._objects.get(str(path[0])), torch.nn.Module | torch.optim.Optimizer)
            if key in buffers or not is_weight:
                if value.nbytes <= _MOST_OWN_BYTES:
                    contents.in_skeleton.add(key)
                    return value.to("cpu", copy=True)
                contents.may_differ.add(key)
            return Placeholder(key, False)

        states = {}
        for name, value in self._objects.items():
            if isinstance(value, torch.nn.Module):
                buffers |= {_key_of((name, buffer)) for buffer, _ in value.named_buffers()}
            states[name] = _map_leaves(self._state_of(value), (name,), take)
        buckets = {name: ddp_buckets.gradient_order(value) for name, value in self._wrapped.items()}
        contents.skeleton = {"objects": states, "random": random_state(), "ddp_buckets": buckets}
        gradients = {
            key: each.grad for key, each in self._parameters().items() if with_gradients and each.grad is not None
        }
        contents.skeleton["gradients"] = _map_leaves(gradients, (_GRADIENTS,), take)
        contents.skeleton["optimizers"] = self.describe_optimizers()
        return contents

    def load(self, skeleton: Mapping[str, Any], fill: Callable[[str, Any, bool], Any]) -> None:
        """`fill(key, tensor, must_be_new)` returns the saved tensor, in `tensor` or in a new one that is like it."""
        if skeleton["objects"].keys() != self._objects.keys():
            raise ValueError(f"it has {sorted(skeleton['objects'])}, and State was given {sorted(self._objects)}")
        for name, (kind, _) in self.describe_optimizers().items():
            if (before := skeleton["optimizers"].get(name, ("no optimizer",))[0]) != kind:
                raise ValueError(f"its {name} is {before}, and the program's is {kind}")
        self._gradients = {}
        parameters = self._parameters()
        for key, leaf in skeleton["gradients"].items():
            gradient = fill(leaf.key, parameters[key], True) if isinstance(leaf, Placeholder) else leaf
            self._gradients[parameters[key]] = gradient.to(parameters[key].device)
        for name, value in self._objects.items():
            self._load_object(name, value, skeleton["objects"][name], fill)

    def finish_loading(self, skeleton: Mapping[str, Any]) -> None:
        """The part that needs all ranks, once all have loaded."""
        for name, value in self._wrapped.items():
            ddp_buckets.rebuild(value, skeleton["ddp_buckets"][name])
        while self._gradients:
            parameter, gradient = self._gradients.popitem()
            parameter.grad = gradient

    def describe_optimizers(self) -> dict[str, tuple[str, str]]:
        """Each one's class, and the settings that it was made with."""
        described = {}
        for name, value in self._objects.items():
            if isinstance(value, torch.optim.Optimizer):
                value = getattr(value, "optimizer", value)  # Accelerate wraps it
                settings = {key: each for key, each in value.defaults.items() if isinstance(each, float | tuple)}
                described[name] = (type(value).__name__, str(settings))
        return described

    def _parameters(self) -> dict[str, Any]:
        return {
            _key_of((model_name, name)): parameter
            for model_name, model in self._objects.items()
            if isinstance(model, torch.nn.Module)
            for name, parameter in model.named_parameters()
        }

    def _load_object(self, name: str, value: Any, saved: Any, fill: Callable[[str, Any, bool], Any]) -> None:
        current: dict[str, Any] = {}
        _map_leaves(self._state_of(value), (name,), lambda path, leaf: current.setdefault(_key_of(path), leaf))
        parameters = self._parameters_of(value) if isinstance(value, torch.optim.Optimizer) else {}

        def restore(path: Path, leaf: Any) -> Any:
            present = current.get(_key_of(path))
            present = present.detach() if isinstance(present, torch.Tensor) else None
            if isinstance(leaf, torch.Tensor):
                return leaf if present is None else leaf.to(present.device)
            if not isinstance(leaf, Placeholder):
                return leaf
            if present is not None and isinstance(value, torch.nn.Module):
                return fill(leaf.key, present, False)
            # An optimizer has no state before its first step. What it will have is laid out like its parameter.
            if present is None and len(path) > 2 and path[1] == "state":
                present = parameters.get(str(path[2]))
            restored = fill(leaf.key, present, True)
            if leaf.is_distributed and not is_distributed(restored):
                raise ValueError(f"{leaf.key} was sharded, and the program has no tensor that shows how")
            return restored

        state = _map_leaves(saved, (name,), restore)
        if isinstance(value, torch.optim.Optimizer) and "param_groups" in state:
            saved_names = [each for group in state["param_groups"] for each in group["params"]]
            if sorted(saved_names) != sorted(parameters):
                raise ValueError(f"its {name} has other parameters than the program's")
            state = _renamed(state, {each: index for index, each in enumerate(parameters)})
            for group in state["param_groups"]:
                group["params"].sort()
        value.load_state_dict(state)

    def _parameters_of(self, optimizer: Any) -> dict[str, Any]:
        """In the optimizer's order, by their names in the models, or else by number."""
        has_one_model = sum(isinstance(each, torch.nn.Module) for each in self._objects.values()) == 1
        names = {id(each): key.partition(".")[2] if has_one_model else key for key, each in self._parameters().items()}
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        return {names.get(id(each), str(index)): each for index, each in enumerate(parameters)}

    def _state_of(self, value: Any) -> Any:
        state = value.state_dict()
        if isinstance(value, torch.optim.Optimizer) and "param_groups" in state:
            return _renamed(state, dict(enumerate(self._parameters_of(value))))
        return state


def _renamed(state: Mapping[str, Any], names: Mapping[Any, Any]) -> dict[str, Any]:
    """An optimizer's state_dict, with other keys for its parameters."""
    return {
        **state,
        "state": {names.get(key, key): each for key, each in state["state"].items()},
        "param_groups": [
            group | {"params": [names[key] for key in group["params"]]} for group in state["param_groups"]
        ],
    }
