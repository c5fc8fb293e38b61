"""Reading small results from a card. Each read waits for the card, so checks share the next one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

Check = Callable[..., None]

_waiting: ContextVar[list[tuple[Check, tuple[Tensor, ...]]] | None] = ContextVar(
    "torchid_checks", default=None
)


def read(*tensors: Tensor) -> list[Tensor]:
    """The tensors of one device on the host, by one transfer. The checks that were waiting run first."""
    waiting = _waiting.get() or []
    checks, waiting[:] = waiting[:], []
    copies = iter(_copied([x for _, values in checks for x in values] + list(tensors)))
    for check, values in checks:
        check(*(next(copies) for _ in values))
    return list(copies)


def _copied(tensors: list[Tensor]) -> list[Tensor]:
    if len(tensors) < 2 or any(x.is_cpu or x.device != tensors[0].device for x in tensors):
        return [x.detach().cpu() for x in tensors]
    joined = torch.cat(
        [x.detach().contiguous()[..., None].view(torch.uint8).flatten() for x in tensors]
    ).cpu()
    parts = joined.split([x.nbytes for x in tensors])
    return [part.clone().view(x.dtype).view(x.shape) for part, x in zip(parts, tensors, strict=True)]


def check_on_host(check: Check, *tensors: Tensor) -> None:
    """Call ``check``, which may raise, on host copies: at once, or in `sharing_reads` by the next `read`."""
    if (waiting := _waiting.get()) is None or tensors[0].is_cpu:
        check(*read(*tensors))
    else:
        waiting.append((check, tensors))


@contextmanager
def sharing_reads() -> Iterator[None]:
    """Let checks wait until the block's end at most. One that fails replaces any error that followed it."""
    token = _waiting.set([])
    try:
        yield
    finally:
        try:
            read()
        finally:
            _waiting.reset(token)
