"""The check that a card must pass, once in each process, before it runs the fused scan."""

import functools
import importlib.util
import logging
import time

import torch

from torchid.neighbors.backends.rounding import Products
from torchid.neighbors.backends.scanning import Scan, torch_scan
from torchid.neighbors.fused.scan import fused_scan

_LOG = logging.getLogger("torchid.neighbors")
_LEAST_CAPABILITY = (8, 0)
# Rows, columns and width. None is a multiple of a tile, so that the edges are checked too.
_TRIAL, _COUNT = (4000, 40_000, 136), 16


def card_scan(device: torch.device) -> Scan:
    """The scan for float16 tables on a GPU: the fused one unless there is an `objection`."""
    return torch_scan if objection(device) else fused_scan


@functools.cache
def objection(device: torch.device) -> str | None:
    """Why the fused scan is not used on this device; None if it is."""
    if (
        device.type != "cuda"
        or torch.version.hip
        or torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY
    ):
        return "it needs an NVIDIA card of compute capability 8.0 or later"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if reason := try_out(fused_scan, device):
        _LOG.info("The fused scan is not used on %s: %s", device, reason)
    return reason


def try_out(scan: Scan, device: torch.device, shape: tuple[int, int, int] = _TRIAL) -> str | None:
    """What speaks against ``scan``, if it fails, differs from the plain scan, or is slower."""
    (n_rows, n_columns, width), generator = shape, torch.Generator(device).manual_seed(0)
    # Products of small whole numbers are exact, so the two must agree to the last bit.
    table = torch.randint(16, (1, n_rows + n_columns, width), generator=generator, device=device).half()
    queries, points = (part.contiguous() for part in table.split([n_rows, n_columns], 1))
    job = queries, points, _COUNT, Products()
    try:
        (scores, columns), plain_scores = scan(*job), torch_scan(*job)[0]
        named = (points[0, columns[0]].float() * queries[0, :, None]).sum(-1)
        distinct = bool((columns.sort(-1).values.diff() > 0).all())
        if not (distinct and torch.equal(scores, plain_scores) and torch.equal(scores[0], named)):
            return "its results differ from the plain scan's"
    except Exception as error:  # Triton, its C compiler and the driver each fail in their own ways.
        return f"it failed with {type(error).__name__}: {error}"

    def seconds(timed: Scan) -> float:
        start = time.perf_counter()
        float(timed(*job)[0].sum())  # Reading the sum waits for the card.
        return time.perf_counter() - start

    fused, plain = (min(seconds(timed) for _ in range(3)) for timed in (scan, torch_scan))
    return f"it is slower: {fused * 1e3:.2g} ms against {plain * 1e3:.2g}" if fused > plain else None
