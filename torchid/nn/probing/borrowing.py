"""Running a user's model and leaving it as it was."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch's wrappers; the forward pass of a distributed one would wait for other ranks."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def check_model(model: nn.Module, sharded: bool) -> None:
    """Refuse a model that a probe would change, or on which it would wait for ever."""
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise ValueError("The model has lazy parameters that a probe would initialise; run it once first.")
    # By name, since importing these classes takes a second.
    kinds = {kind.__name__ for part in [*model.modules(), *model.parameters()] for kind in type(part).__mro__}
    if kinds & {"DTensor", "FSDPModule", "FullyShardedDataParallel"} and not sharded:
        raise ValueError(
            "The model is sharded, so its forward pass waits for the other ranks. Call probe with "
            "sharded=True on every rank, with equally many batches on each."
        )


@contextmanager
def restoring(model: nn.Module, attributes: bool) -> Iterator[None]:
    """Put back the model's modes and buffers afterwards, and with ``attributes`` its other attributes too."""
    saved = {module: dict(vars(module)) for module in model.modules()}
    modes = {module: module.training for module in saved}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in saved
        for name, buffer in module.named_buffers(recurse=False)
        if not buffer.is_meta
    ]
    try:
        yield
    finally:
        model.train(modes[model])
        for module, mode in modes.items():
            module.training = mode
            if attributes:
                vars(module).clear()
                vars(module).update(saved[module])
        for module, name, buffer, before in buffers:
            if getattr(module, name) is not buffer:
                # A cache that was rebuilt keeps its size in a plain attribute.
                setattr(module, name, buffer)
                vars(module).update(saved[module])
            if not torch.equal(buffer, before):
                buffer.copy_(before)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[ExitStack]:
    """Run without gradients in eval mode; afterwards restore the model and the global random state."""
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus), restoring(model, False), ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            # Code that is already compiled ignores new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        model.eval()
        yield stack
