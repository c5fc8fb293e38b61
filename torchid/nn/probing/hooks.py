"""Runs the model on each batch, and hands on its layers' outputs with their layouts and masks."""

import fnmatch
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchid.nn.probing.batches import Caller, required_arguments
from torchid.nn.probing.borrowing import restoring
from torchid.nn.probing.layout import InputAxis, Layout, Trials, columns, declared_axis, parse_layout
from torchid.nn.probing.masks import INNER_MASKS, Masks, token_masks
from torchid.nn.probing.pooling import Pooling, activation, is_ragged, padded, pool, whole
from torchid.nn.probing.recorder import Recorder, input_keys
from torchid.nn.probing.tracing import Trace, Tracer
from torchid.nn.profiles.reservoir import portable


class Hooks:
    """Feeds a `Recorder`. ``forward`` runs the model on a batch; by default the batch is its arguments."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[[Any], object] | None,
        recorder: Recorder,
        skip: int,
        layout: str | Mapping[str, str] | None,
    ) -> None:
        self._model, self._forward, self._recorder, self._skip = model, forward, recorder, skip
        self._caller, self._masks, self._tracer = Caller(model), Masks(), Tracer()
        given = layout if isinstance(layout, Mapping) else {} if layout is None else {"*": layout}
        self._given = {pattern: (parse_layout(letters), len(letters)) for pattern, letters in given.items()}
        self._trials = Trials() if isinstance(layout, str) else None
        self._layouts: dict[tuple[str, int], Layout] = {}
        self._traces: dict[str, Trace] = {}
        self._first = True

    def attach(self, layers: dict[str, nn.Module], stack: ExitStack) -> None:
        """Hook the layers, and the modules around them that take a mask, until ``stack`` closes."""
        stack.enter_context(self._model.register_forward_pre_hook(self._note_arguments, with_kwargs=True))
        for name, module in self._model.named_modules():
            if name and any(f"{layer}.".startswith(f"{name}.") for layer in layers):
                names = list(inspect.signature(module.forward).parameters)
                if set(names) & set(INNER_MASKS):
                    hook = partial(self._note_mask, name, names)
                    stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for name, module in layers.items():
            stack.enter_context(module.register_forward_hook(partial(self._note_output, name)))

    def run(self, batch: Any) -> None:
        """One forward pass. The first is traced, and preceded by the trials."""
        call = self._caller.unpack(batch)
        if self._forward is None:
            call = self._caller.prepared(call)
            batch = call.args, call.kwargs
        if self._trials is None:
            self._trials = Trials(self._run_trial, batch)
        arguments, axis = self._caller.named(call.args, call.kwargs), self._trials.axis
        named, by_content = call.unused | arguments, self._forward is None and axis == 0
        self._recorder.start(input_keys(arguments, token_masks(named)) if by_content else None, call.labels)
        self._sizes = [
            column.shape[axis] if axis else len(column) for column in columns(batch)[: axis or None]
        ]
        self._tracer.name(named)
        with self._tracer if self._first else nullcontext():
            self._pass(batch, named, self._record)
        self._first = False

    def _pass(self, batch: Any, named: dict[str, Any], sink: Callable[[str, nn.Module, Any], None]) -> None:
        self._calls: Counter[str] = Counter()
        self._sink, self._masks = sink, Masks()
        self._masks.add(named)
        self._model(*batch[0], **batch[1]) if self._forward is None else self._forward(batch)

    def _run_trial(self, batch: Any, callback: Callable[[str, Tensor], None]) -> None:
        def sink(layer: str, _: nn.Module, values: Any) -> None:
            if values is not None and not is_ragged(values):
                callback(layer, values)

        with restoring(self._model, attributes=True):
            self._pass(batch, {}, sink)

    def _note_arguments(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        named = self._caller.named(args, kwargs)
        self._masks.add(named)
        self._tracer.name(named)

    def _note_mask(self, name: str, parameters: list[str], _: nn.Module, args: Any, kwargs: Any) -> None:
        self._masks.add_inner(name, dict(zip(parameters, args, strict=False)) | kwargs)

    def _note_output(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        """Later calls of a module in one pass are the layers "name#2", ..."""
        self._calls[name] += 1
        self._tracer.paused = True
        self._sink(
            name if self._calls[name] == 1 else f"{name}#{self._calls[name]}", module, activation(output)
        )
        self._tracer.paused = False

    def _record(self, layer: str, module: nn.Module, values: Any) -> None:
        if isinstance(values, Tensor):
            self._traces.setdefault(layer, self._tracer[values])
        for title, pooling in self._recorder.poolings.items():
            if (layer, title) not in self._recorder.failures:
                try:
                    points, real = self._pool(layer, module, values, pooling)
                    dtype = values.data.dtype if values.data.is_floating_point() else points.dtype
                    self._recorder.add(layer, title, portable(points), portable(real), torch.finfo(dtype).eps)
                except ValueError as error:
                    self._recorder.fail(layer, title, str(error))

    def _pool(self, layer: str, module: nn.Module, values: Any, pooling: Pooling) -> tuple[Tensor, Tensor]:
        """``(inputs, points, features)``, and which of those points are real."""
        if values is None:
            raise ValueError("its output holds no tensor.")
        mask: Tensor | None
        if is_ragged(values):
            (tokens, mask), is_sequence = padded(values), True
            if callable(pooling):
                return whole(pooling(*(tokens, mask)[: max(1, len(required_arguments(pooling)))]))
        elif callable(pooling):
            return whole(self._apply(pooling, layer, module, values))
        else:
            if values.ndim == 1:
                raise ValueError(
                    "its output has one axis, not (inputs, features). Is each batch a single input?"
                )
            layout, n_inputs = self._layout(layer, module, values), self._input_counts()[0]
            plain = values.ndim == 2 and layout.inputs.fold == 1
            if plain and pooling == "sequence":
                raise ValueError(f"its output of shape {tuple(values.shape)} has no tokens.")
            flat = layout.inputs.first(values, n_inputs)
            if plain or (pooling == "flatten" and not layout.features and values.ndim > 3):
                return whole(flat)
            tokens, is_sequence = layout.tokens(values, n_inputs)
            mask = self._mask(layer, tokens)
            if pooling == "flatten" and mask is None and not (is_sequence and self._skip):
                return whole(flat)
        # In a causal model the first token can be thousands of times larger than the rest.
        first = pooling == "auto" and (mask is not None or tokens.shape[1] > 1)
        return pool(tokens, mask, pooling, max(self._skip, first) if is_sequence else 0)

    def _apply(
        self, function: Callable[..., Tensor], layer: str, module: nn.Module, values: Tensor
    ) -> Tensor:
        """A user's pooling. It gets the output as it is, except from torch's own tokens-first modules."""
        shown = values.transpose(0, 1) if declared_axis(module, values) else values
        if len(required_arguments(function)) < 2:
            return function(shown)
        try:
            tokens = self._layout(layer, module, values).tokens(values, self._input_counts()[0])[0]
            mask = self._mask(layer, tokens)
        except ValueError:
            mask = None
        return function(shown, mask)

    def _input_counts(self) -> list[int]:
        """The lengths of the batch's columns, and then of the model's arguments, which a batch may hide."""
        return [*self._sizes, *map(len, columns(self._masks.arguments))] or [-1]

    def _layout(self, layer: str, module: nn.Module, values: Tensor) -> Layout:
        key = layer, values.ndim
        if key not in self._layouts:
            assert self._trials is not None
            features, axis = self._traces[layer].features, declared_axis(module, values)
            given = [
                layout
                for pattern, (layout, n_axes) in self._given.items()
                if n_axes == values.ndim and fnmatch.fnmatchcase(layer, pattern)
            ]
            if given:
                self._layouts[key] = given[0]
            elif axis is not None:
                self._layouts[key] = Layout(InputAxis(axis), (2,))
            else:
                inputs = self._trials.input_axis(layer, values, features, self._input_counts())
                self._layouts[key] = Layout(inputs, features)
        return self._layouts[key]

    def _mask(self, layer: str, tokens: Tensor) -> Tensor | None:
        origin, shape = self._traces[layer].origin, (len(tokens), tokens.shape[1])
        mask = self._masks.find(layer.partition("#")[0], origin, shape)
        if mask is not None:
            return mask.to(tokens.device)
        if shape[1] > 1 and (given := self._masks.given(origin, shape)) is not None and not given.all():
            self._recorder.notes[layer] = (
                f"Padding counts: a mask of {given.shape[1]:,} tokens can't cover {shape[1]:,} positions."
            )
        return None
