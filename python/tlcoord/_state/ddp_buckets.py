"""Gives a resumed DDP model the gradient buckets that it had.

DDP lays its buckets out again after its first step, in the order in which the gradients came. With three ranks or more,
a gradient's place in its bucket decides the order of its sum. So the first step after a restart would differ in its
last bits from that step of an undisturbed run.
"""

from typing import Any

import torch


def _rebuilds_buckets(model: Any) -> bool:
    return (
        isinstance(model, torch.nn.parallel.DistributedDataParallel)
        and model.process_group.size() > 2
        and not (model.find_unused_parameters or model.static_graph or model._comm_hooks)
    )


def _rebuild_now(model: Any) -> None:
    """What DDP would do as the next forward pass begins."""
    if model.reducer._rebuild_buckets():
        model._has_rebuilt_buckets = True


def gradient_order(model: Any) -> list[int]:
    """Indices of its parameters. Empty where the buckets do not matter. All ranks must call it."""
    if not _rebuilds_buckets(model):
        return []
    _rebuild_now(model)
    if model._has_rebuilt_buckets and not hasattr(model, "_tlcoord_gradient_order"):
        buckets = model.reducer._get_zeros_like_grad_buckets()
        indices = {id(each): index for index, each in enumerate(model.parameters())}
        model._tlcoord_gradient_order = [indices[id(each)] for bucket in buckets for each in bucket.parameters()]
    return list(getattr(model, "_tlcoord_gradient_order", []))


def rebuild(model: Any, order: list[int]) -> None:
    """Runs a backward pass of zeros in that order. All ranks must call it."""
    if not order or not _rebuilds_buckets(model) or model._has_rebuilt_buckets:
        return
    parameters = list(model.parameters())
    model.reducer.prepare_for_forward()
    model.reducer.prepare_for_backward([])
    with torch.enable_grad():
        for index in order:
            parameters[index].backward(torch.zeros_like(parameters[index]))
    _rebuild_now(model)
    for parameter in parameters:
        parameter.grad = None
