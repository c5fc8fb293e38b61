"""Sums and gathers over the ranks of a process group. With ``group=None`` each is the identity.

The user's script creates the group; nothing here starts or ends one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

type Group = Any
"""A ``torch.distributed.ProcessGroup``, or ``None`` for a single process."""


def rank(group: Group) -> int:
    """This process's position in the group."""
    return 0 if group is None else dist.get_rank(group)


def world_size(group: Group) -> int:
    """The number of processes in the group."""
    return 1 if group is None else dist.get_world_size(group)


def all_reduce_sum(values: Tensor, group: Group) -> Tensor:
    """The sum over ranks, the same on each."""
    if group is None:
        return values
    summed = values.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(summed, group=group)
    return summed


def gather_objects(value: Any, group: Group) -> list[Any]:
    """Every rank's small Python value, in rank order."""
    if group is None:
        return [value]
    values = [None] * world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def first_row(n_rows: int, group: Group) -> int:
    """Where this rank's ``n_rows`` start in the result of `gather_rows`."""
    return sum(gather_objects(n_rows, group)[: rank(group)])


def gather_rows(rows: Tensor, group: Group) -> Tensor:
    """Every rank's rows, joined in rank order. Ranks may hold different numbers, or none."""
    if group is None:
        return rows
    sizes = gather_objects(len(rows), group)
    padded = rows.new_zeros(max(sizes), *rows.shape[1:])
    padded[: len(rows)] = rows.detach()
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded, group=group)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])


@contextmanager
def raise_on_all_ranks(group: Group) -> Iterator[None]:
    """Raise on every rank if the block raises on one, so that none is left waiting.

    The block must not communicate.
    """
    try:
        yield
    except Exception as error:
        gather_objects(f"{type(error).__name__}: {error}", group)
        raise
    for other, message in enumerate(gather_objects(None, group)):
        if message is not None:
            raise ValueError(f"Rank {other} failed with {message}")


def check_ranks_agree(settings: dict[str, Any], group: Group) -> None:
    """Raise on every rank unless all have the same settings, so that all go on, or fail, alike."""
    if group is None:
        return
    written = {name: repr(x.tolist() if hasattr(x, "tolist") else x) for name, x in settings.items()}
    first, *others = gather_objects(written, group)
    for other, theirs in enumerate(others, 1):
        for name, value in first.items():
            if (own := theirs.get(name, "")) != value:
                raise ValueError(
                    f"All ranks must agree on {name}: rank 0 has {value:.60}, rank {other} {own:.60}."
                )


def ring(rows: Tensor, group: Group) -> Iterator[tuple[int, Tensor]]:
    """Each rank's rows in turn, with their owner, passed round so that a rank holds two others at most."""
    me, sizes = rank(group), gather_objects(len(rows), group)
    yield me, rows
    for step in range(1, len(sizes)):
        owner = (me - step) % len(sizes)
        arriving = rows.new_empty(sizes[owner], *rows.shape[1:])
        moves = [
            dist.P2POp(move, shard, group=group, group_peer=(me + side) % len(sizes))
            for move, shard, side in ((dist.isend, rows.contiguous(), 1), (dist.irecv, arriving, -1))
            if shard.numel()
        ]
        for request in dist.batch_isend_irecv(moves) if moves else ():
            request.wait()
        rows = arriving
        yield owner, rows
