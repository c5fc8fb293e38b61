"""`probe`: the dimension of a network's layers, in one call."""

import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import length_hint
from typing import Any

import torch
from torch import nn

from torchid.inputs import check_choice, check_count
from torchid.nn.probing.batches import as_batches, prepared, unpack
from torchid.nn.probing.blocks import Selector, choose_layers
from torchid.nn.probing.pooling import POOLINGS, Pooling
from torchid.nn.probing.profile import LayerDimension, Profile, average, measure
from torchid.nn.probing.recorder import Recorder
from torchid.progress import progress_bar
from torchid.sampling import Seed, make_generator


def probe(
    model: nn.Module,
    batches: Any,
    layers: Selector | Iterable[Selector] | None = None,
    *,
    pooling: Pooling | Iterable[Pooling] = "auto",
    skip_tokens: int = 0,
    whiten: bool = False,
    by_class: bool = False,
    segment: bool = False,
    forward: Callable[[nn.Module, Any], object] | None = None,
    batch_size: int = 64,
    max_points: int = 10_000,
    random_state: Seed = 0,
    progress: bool | None = None,
) -> Profile:
    """The intrinsic dimension of each layer's outputs. The model runs in eval mode and is left as it was.

    Parameters
    ----------
    model : torch.nn.Module
        Any module.
    batches : iterable, array, dict, tuple or Dataset
        An iterable of tensors, tuples or dicts, such as a DataLoader. Or a whole data set, to cut by
        ``batch_size``: an array, a dict of arrays, ``(inputs, labels)`` or a Dataset.
    layers : str, re.Pattern, type, torch.nn.Module or a list of them, optional
        Names, patterns such as "blocks.*", regular expressions, types or modules. By default the blocks that
        recur in the model, or without any its single operations.
    pooling : str, callable or a list of them, default="auto"
        How an output with tokens or positions becomes points; several share one forward pass.
        "mean": over real tokens or positions. "auto": the same, without a sequence's first token.
        "first", "last": that real token. "flatten": all of them, joined. "tokens": each is a point.
        "sequence": each input is a cloud of its own. Or a function of the output, and of the token mask
        if it takes two arguments, that returns a row per input.
    skip_tokens : int, default=0
        How many leading real tokens to leave out.
    whiten, by_class, segment : bool, default=False
        Also estimate after whitening; for each label; with `torchid.Hidalgo`.
    forward : callable, optional
        Runs the model, as ``forward(model, batch)``, where the batch is not simply its arguments.
    batch_size : int, default=64
        The inputs in each batch that is cut from a whole data set.
    max_points : int, default=10000
        The most points to keep per layer; fewer if `torchid.memory_budget` requires it.
    random_state : int, generator or None, default=0
        Seeds the choice of those points.
    progress : bool, optional
        Whether to show progress bars; by default, on a terminal.

    Returns
    -------
    Profile
        The result for each layer and pooling.

    Examples
    --------
    >>> import torch, torchid
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 2))
    >>> profile = torchid.probe(model, torch.randn(1000, 4))
    >>> {layer: round(dimension) for layer, dimension in profile.dimensions.items()}
    {'0': 4, '1': 2}
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    inner = _unwrapped(model)
    modules, poolings = choose_layers(inner, layers), _named_poolings(pooling)
    seed = make_generator(random_state, torch.device("cpu")).initial_seed()
    skip, max_points = check_count(skip_tokens, "skip_tokens", 0), check_count(max_points, "max_points", 3)
    recorder = Recorder(inner, poolings, skip, max_points, seed)
    batches = as_batches(batches, check_count(batch_size, "batch_size"))
    with _in_eval_mode(inner) as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(functools.partial(recorder.record, name)))
        bar = stack.enter_context(progress_bar(length_hint(batches) or None, "Forward passes", progress))
        for batch in batches:
            call = unpack(batch, inner) if forward else prepared(unpack(batch, inner), inner)
            recorder.start(call, forward is None, by_class)
            forward(model, batch) if forward else inner(*call.args, **call.kwargs)
            bar.update()

    results: dict[str, dict[str, LayerDimension]] = {title: {} for title in poolings}
    skipped = recorder.failures
    called = {layer for layer, _ in [*recorder.streams, *skipped]}
    idle = [name for name in modules if layers is not None and name not in called]
    skipped |= {(name, title): "it was never called." for name in idle for title in poolings}
    with progress_bar(len(recorder.streams), "Estimates", progress) as bar:
        for layer, title in list(recorder.streams):
            stream = recorder.streams.pop((layer, title))
            sample = stream.reservoir.sample()
            precision = stream.precision if whiten else None
            try:
                if title == "sequence":
                    result = average(sample, stream.width)
                else:
                    result = measure(sample, seed, precision, list(recorder.classes), segment)
            except ValueError as error:
                skipped[layer, title] = str(error)
            else:
                if stream.reservoir.overflowed:
                    result.notes.append(f"Sampled: {len(sample.keys):,} random points were kept.")
                results[title][layer] = result
            bar.update()
    reasons = " ".join(f"{layer} ({title}): {why}" for (layer, title), why in list(skipped.items())[:3])
    if not any(results.values()):
        raise ValueError(f"No layer has an estimate. {reasons or 'There were no batches, or no layer ran.'}")
    if skipped:
        warnings.warn(f"No estimate for {len(skipped)} layer(s); see .skipped. {reasons}", stacklevel=2)
    return Profile(results, skipped)


def _named_poolings(pooling: Pooling | Iterable[Pooling]) -> dict[str, Pooling]:
    named: dict[str, Pooling] = {}
    for one in [pooling] if isinstance(pooling, str) or callable(pooling) else pooling:
        if isinstance(one, str):
            check_choice(one, "pooling", POOLINGS)
            named[one] = one
        else:
            name = getattr(one, "__name__", "custom").strip("<>")
            named[f"{name} {len(named) + 1}" if name in named or name in POOLINGS else name] = one
    if not named:
        raise ValueError("pooling is empty.")
    return named


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch's wrappers; the forward pass of a distributed one would wait for other ranks."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[ExitStack]:
    """Put the model in eval mode; afterwards restore its modes and buffers, and the global random state."""
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise ValueError("The model has lazy parameters that a probe would initialise; run it once first.")
    attributes = {module: dict(vars(module)) for module in model.modules()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng(gpus):
        if "torch._dynamo" in sys.modules:
            # Code that is already compiled ignores new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            model.eval()
            yield stack
        finally:
            model.train(attributes[model]["training"])
            for module, saved in attributes.items():
                module.training = saved["training"]
            for module, name, buffer, before in buffers:
                if getattr(module, name) is not buffer:
                    # A cache that was rebuilt keeps its size in a plain attribute.
                    setattr(module, name, buffer)
                    vars(module).update(attributes[module])
                if not torch.equal(buffer, before):
                    buffer.copy_(before)
