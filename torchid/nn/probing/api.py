"""`probe`: the dimension of a network's layers, in one call."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import length_hint
from typing import Any

from torch import nn

from torchid.inputs import check_count
from torchid.nn.probing.batches import as_batches
from torchid.nn.probing.blocks import Selector, choose_layers
from torchid.nn.probing.borrowing import check_model, in_eval_mode, unwrapped
from torchid.nn.probing.hooks import Hooks
from torchid.nn.probing.pooling import Pooling, named_poolings
from torchid.nn.probing.recorder import Recorder
from torchid.nn.profiles.estimators import Method
from torchid.nn.profiles.measuring import add_segments, average, in_input_order, measure
from torchid.nn.profiles.profile import LayerDimension, Profile
from torchid.progress import progress_bar
from torchid.sampling import Seed

# A list with a profile for each epoch should not fill the memory unasked.
_KEPT_BYTES = 256 * 2**20


def probe(
    model: nn.Module,
    batches: Any,
    layers: Selector | Iterable[Selector] | None = None,
    *,
    pooling: Pooling | Iterable[Pooling] = "auto",
    estimator: Any = None,
    metric: str = "euclidean",
    n_splits: int = 10,
    keep_activations: bool | None = None,
    layout: str | Mapping[str, str] | None = None,
    skip_tokens: int = 0,
    whiten: bool = False,
    by_class: bool = False,
    segment: bool = False,
    forward: Callable[[nn.Module, Any], object] | None = None,
    batch_size: int = 64,
    max_points: int = 10_000,
    random_state: Seed = 0,
    sharded: bool = False,
    progress: bool | None = None,
) -> Profile:
    """The intrinsic dimension of each layer's outputs, with error bars.

    The model runs in eval mode and is left as it was. Before the first batch it runs on two and on three of
    its inputs, which shows the axis of the inputs in each output.

    Parameters
    ----------
    model : torch.nn.Module
        Any module.
    batches : iterable, array, dict, tuple or Dataset
        An iterable of tensors, tuples or dicts, such as a DataLoader. Or a whole data set, to cut by
        ``batch_size``: an array, a dict of arrays, ``(inputs, labels)``, lists of token ids or a Dataset.
    layers : str, re.Pattern, type, torch.nn.Module or a list of them, optional
        Names, patterns such as "blocks.*", regular expressions, types or modules. By default the blocks that
        recur in the model, or without any its single operations.
    pooling : str, callable or a list of them, default="auto"
        How an output with tokens or positions becomes points; several share one forward pass.
        "mean": over real tokens or positions. "auto": the same, without a sequence's first token.
        "first", "last": that real token. "flatten": all of them, joined. "tokens": each is a point.
        "sequence": each input is a cloud of its own. Or a function of the output, and of the token mask
        if it takes two arguments, that returns a row per input.
    estimator : estimator, callable, or a list or dict of them, optional
        Any estimator of dimension, `torchid.estimate`, or a function from points to a number. The first gives
        ``dimension``, and all share one search. By default `torchid.Gride` at one rank for all layers, and
        `torchid.TwoNN`, less the inputs that all layers take for repeats; for
        the pooling "sequence", ``MLE(k=5)``.
    metric : str, default="euclidean"
        As in `torchid.knn`. It applies to the estimators that have a metric and were not given another.
    n_splits : int, default=10
        How often the inputs are split in halves for the error bars; 0 for none.
    keep_activations : bool, optional
        Keep the samples in the profile, for `Profile.compare`. By default they are kept if all of them take
        at most 256 MiB.
    layout : str or dict, optional
        The axes of the outputs, where they can't be worked out: a letter for each, "b" for the inputs, "c"
        for the features and any other for tokens or positions. A string such as "bhwc" applies to all outputs
        of that many axes, and spares the trial passes. A dict maps patterns of layer names to such strings.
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
        Seeds the choice of those points and of the halves.
    sharded : bool, default=False
        Confirms that all ranks of a sharded model make this call. Each gets the profile of its own batches.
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
    inner = unwrapped(model)
    check_model(inner, sharded)
    modules, method = choose_layers(inner, layers), Method.checked(estimator, metric, n_splits, random_state)
    max_points, skip = check_count(max_points, "max_points", 3), check_count(skip_tokens, "skip_tokens", 0)
    recorder = Recorder(named_poolings(pooling), method.per_cloud, by_class, max_points, method.seed)
    hooks = Hooks(inner, forward and partial(forward, model), recorder, skip, layout)
    batches = as_batches(batches, check_count(batch_size, "batch_size"), token_lists=forward is None)
    with in_eval_mode(inner) as stack:
        hooks.attach(modules, stack)
        bar = stack.enter_context(progress_bar(length_hint(batches) or None, "Forward passes", progress))
        for batch in batches:
            hooks.run(batch)
            bar.update()

    called, skipped = {layer for layer, _ in [*recorder.streams, *recorder.failures]}, recorder.failures
    idle = [name for name in modules if layers is not None and name not in called]
    skipped |= {(name, title): "it was never called." for name in idle for title in recorder.poolings}
    if keep_activations is None:
        pooled = (stream for (_, title), stream in recorder.streams.items() if title != "sequence")
        keep_activations = sum(stream.reservoir.sample().points.nbytes for stream in pooled) <= _KEPT_BYTES
    results = {}
    with progress_bar(len(recorder.poolings), "Estimates", progress) as bar:
        for title in recorder.poolings:
            results[title] = _conclude(recorder, title, method, whiten, by_class, segment, keep_activations)
            bar.update()
    reasons = " ".join(f"{layer} ({title}): {why}" for (layer, title), why in list(skipped.items())[:3])
    if not any(results.values()):
        raise ValueError(f"No layer has an estimate. {reasons or 'There were no batches, or no layer ran.'}")
    if skipped:
        warnings.warn(f"No estimate for {len(skipped)} layer(s); see .skipped. {reasons}", stacklevel=2)
    return Profile(results, skipped, metric)


def _conclude(
    recorder: Recorder, title: str, method: Method, whiten: bool, by_class: bool, segment: bool, keep: bool
) -> dict[str, LayerDimension]:
    """The layers' results under one pooling. Those without one join the recorder's failures."""
    streams = {key[0]: recorder.streams.pop(key) for key in list(recorder.streams) if key[1] == title}
    results: dict[str, LayerDimension] = {}
    if title == "sequence":
        for layer, stream in streams.items():
            try:
                results[layer] = average(stream.reservoir.held(), list(method.for_sequences), stream.width)
            except ValueError as error:
                recorder.fail(layer, title, str(error))
    else:
        samples = {layer: stream.reservoir.sample() for layer, stream in streams.items()}
        precisions = {layer: stream.precision for layer, stream in streams.items()} if whiten else None
        results, failures = measure(samples, method, precisions, list(recorder.classes), by_class)
        recorder.failures |= {(layer, title): why for layer, why in failures.items()}
        for layer, result in results.items():
            sample, stream = samples.pop(layer), streams.pop(layer)
            points = sample.points[in_input_order(sample)]
            result.activations = points if keep else None
            if segment:
                add_segments(result, points, method)
            if stream.reservoir.overflowed:
                result.notes.append(f"Sampled: {len(points):,} random points were kept.")
    for layer in results.keys() & recorder.notes.keys():
        results[layer].notes.append(recorder.notes[layer])
    return results
