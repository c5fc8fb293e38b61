"""Which padding mask belongs to which output."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchid.inputs import as_tensor

# By preference. torch's own masks are true on the padding, and the others on the real tokens.
MASK_NAMES = {
    "encoder": ("attention_mask", "src_key_padding_mask", "mask"),
    "decoder": ("decoder_attention_mask", "tgt_key_padding_mask"),
}
# Inside a model, a plain "mask" is as likely to be a causal one.
INNER_MASKS = ("attention_mask", "src_key_padding_mask", "tgt_key_padding_mask")


def stack_of(name: str) -> str:
    """The stack that a model's argument feeds."""
    return "decoder" if name.startswith(("decoder_", "tgt")) or name == "labels" else "encoder"


def token_masks(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """For each argument that has padding, its ``(inputs, tokens)`` mask, true on the real tokens."""
    stacks: dict[str, Tensor] = {}
    for stack, names in MASK_NAMES.items():
        for name in names:
            causal = name == "mask" and "src" in arguments
            if stack not in stacks and getattr(arguments.get(name), "ndim", 0) == 2 and not causal:
                stacks[stack] = _real_tokens(name, arguments[name])
    if "decoder" not in stacks and "encoder" in stacks and isinstance(arguments.get("labels"), Tensor):
        # A model makes its decoder's inputs from the labels, which Hugging Face pads with -100.
        stacks |= {"decoder": arguments["labels"] >= 0} if arguments["labels"].ndim == 2 else {}
    return {
        name: stacks[stack_of(name)]
        for name, value in arguments.items()
        if stack_of(name) in stacks and _covers(stacks[stack_of(name)], getattr(value, "shape", ()))
    }


def _real_tokens(name: str, mask: Any) -> Tensor:
    return as_tensor(mask) == 0 if name.endswith("padding_mask") else as_tensor(mask) != 0


def _covers(mask: Tensor, shape: tuple[int, ...]) -> bool:
    return set(mask.shape) <= set(shape) if len(shape) <= 3 else shape[:2] == mask.shape


class Masks:
    """The masks of one forward pass: those of its arguments, and those that its modules hand on."""

    def __init__(self) -> None:
        self.arguments: dict[str, Any] = {}
        self._given: dict[str, Tensor] = {}
        self._inner: dict[str, Tensor] = {}

    def add(self, arguments: Mapping[str, Any]) -> None:
        """Note the entries of a batch, or the arguments that the model got."""
        self.arguments |= arguments
        self._given = token_masks(self.arguments)

    def add_inner(self, module: str, arguments: Mapping[str, Any]) -> None:
        """Note the mask that the module of this name got."""
        self._inner.pop(module, None)
        for name in INNER_MASKS:
            if isinstance(mask := arguments.get(name), Tensor) and mask.ndim == 2:
                self._inner[module] = _real_tokens(name, mask)

    def given(self, origin: str | None, shape: tuple[int, int]) -> Tensor | None:
        """The mask of the argument ``origin``. If that is unknown, the only one of this shape."""
        if origin in self.arguments:
            return self._given.get(origin)
        fitting = {id(mask): mask for mask in self._given.values() if mask.shape == shape}
        if len(fitting) > 1:
            raise ValueError(
                "the encoder's and the decoder's masks both fit it. Pass a function as pooling=."
            )
        return next(iter(fitting.values()), None)

    def find(self, layer: str, origin: str | None, shape: tuple[int, int]) -> Tensor | None:
        """The mask for a layer's ``(inputs, tokens)``, which were computed from the argument ``origin``."""
        own = self.given(origin, shape)
        if (own is None and self._given) or (own is not None and own.shape == shape):
            return own
        # A model that adds tokens, shortens the sequence or finds the padding itself hands on a new mask.
        around = [name for name in self._inner if f"{layer}.".startswith(f"{name}.")]
        return next((self._inner[name] for name in around[::-1] if self._inner[name].shape == shape), None)
