"""Squared distances as one matrix product in a cheap precision, with bounds on its error."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchid.memory import chunks, empty_like
from torchid.numerics import median

# Placed points have norms below this, so that their squares stay inside float16.
_MAX_NORM = 128.0
_ALIGNMENT = 8
_CENTRE_SAMPLE = 64


@dataclass(frozen=True)
class Frame:
    """The origin ``(batch, 1, features)`` and the unit ``(batch, 1, 1)`` in which points are rounded."""

    origin: Tensor
    unit: Tensor

    @classmethod
    def around(cls, points: Tensor, queries: Tensor, mask: Tensor | None) -> "Frame":
        """A frame centred on the points, in which they and the queries fit."""
        low, high = points.amin(1, keepdim=True), points.amax(1, keepdim=True)
        if queries is not points:
            low = low.minimum(queries.amin(1, keepdim=True))
            high = high.maximum(queries.amax(1, keepdim=True))
        # A median, because a far outlier would drag a mean, and with it every point's precision, away.
        step = max(1, points.shape[1] // _CENTRE_SAMPLE, min(points.shape[1] // 5, 64))
        sample = points[:, ::step]
        if mask is not None:
            # Masked rows go to either end in turn.
            present = mask[:, ::step, None]
            sample = sample.where(present, low.where((~present).cumsum(1) % 2 == 0, high))
        diagonal = torch.linalg.vector_norm(high - low, dim=-1, keepdim=True, dtype=torch.float64)
        unit = points.new_empty(diagonal.shape)
        torch.add(diagonal / _MAX_NORM, torch.finfo(points.dtype).tiny, out=unit)
        return cls(median(sample, 1), unit)

    def place(self, points: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The points' coordinates in this frame. Centring, scaling and the cast each round once."""
        return (points - self.origin.to(torch.promote_types(points.dtype, dtype))).div_(self.unit).to(dtype)


@dataclass(frozen=True)
class Rounded:
    """Points rounded to a cheap dtype, laid out as ``[x, |x|^2 in two pieces, 1, 1]``.

    ``table`` is ``(batch, points, columns)``, and ``norms`` holds the ``(batch, points, 1)`` norms of the
    rounded points. Rounding moved no point by more than ``drift * norm + underflow``.
    """

    table: Tensor
    norms: Tensor
    drift: float
    n_features: int

    @classmethod
    def of(cls, points: Tensor, frame: Frame, dtype: torch.dtype, spare_rows: int = 0) -> "Rounded":
        """Round ``(batch, points, features)``, and add rows that are infinitely far from everything."""
        n_clouds, n_points, n_features = points.shape
        wide = torch.promote_types(dtype, torch.float32)
        width = -(-(n_features + 4) // _ALIGNMENT) * _ALIGNMENT
        table = empty_like(points, (n_clouds, n_points + spare_rows, width), dtype).zero_()
        x, first, second = table[:, :n_points, : n_features + 2].split([n_features, 1, 1], -1)
        # The worst case is twice what rounding usually does, and bfloat16 has no digit to spare.
        measured = dtype == torch.bfloat16
        drift = 0.0 if measured else torch.finfo(dtype).eps / 2
        for rows in chunks(n_points, 12 * n_clouds * n_features, points.device):
            x[:, rows] = exact = frame.place(points[:, rows], wide)
            if measured:
                moved = (exact - x[:, rows]).norm(dim=-1) / exact.norm(dim=-1)
                drift = max(drift, float(moved.nan_to_num_(0.0, 0.0).max()))
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide)
        torch.sub(squares := norms.square(), first.copy_(squares), out=second)
        table[:, n_points:, n_features].fill_(math.inf)
        table[:, :, n_features + 2 : n_features + 4].fill_(1)
        return cls(table, norms, 1.01 * drift + 2 * torch.finfo(wide).eps, n_features)

    def facing(self, rows: Tensor) -> Tensor:
        """Rows of a table as ``[-2 x, 1, 1, pieces]``: their product with a table is a squared distance."""
        x, pieces, ones, padding = rows.tensor_split([self.n_features + at for at in (0, 2, 4)], -1)
        return torch.cat([-2 * x, ones, pieces, padding], -1)

    @property
    def sum_error(self) -> float:
        """A product of x and y is off by at most ``sum_error * (|x| + |y|)^2`` before it is stored."""
        # Twice the textbook bound: it also covers the norms' own sums, and tensor cores, which truncate.
        n_roundings = (self.table.shape[-1] + 4) * (1 if self.table.is_cpu else 1.5)
        return n_roundings * torch.finfo(self.norms.dtype).eps + torch.finfo(self.table.dtype).eps ** 2 / 4

    @property
    def store_error(self) -> float:
        """The relative error of storing a product."""
        return torch.finfo(self.table.dtype if self.table.is_cpu else self.norms.dtype).eps / 2

    @property
    def underflow(self) -> float:
        """The absolute error, of a point or a squared norm, from values too small for the dtype."""
        info = torch.finfo(self.table.dtype)
        step = info.tiny * info.eps if self.table.dtype == torch.float16 else math.sqrt(info.tiny)
        return step * math.sqrt(self.n_features)

    def lowest_distance(self, scores: Tensor, norms: Tensor, drift: float) -> Tensor:
        """No point that scores ``scores`` or more with a query of norm ``norms`` is nearer than this.

        A point at a distance r has a norm of at most n + r, for n the query's. So its score errs by at most
        ``sum_error * (6 n^2 + 3 r^2)``, and rounding moved the two by at most ``drift * (2 n + r)``.
        """
        # The terms in u = underflow also cover a move by 4 u, since (r - 4 u)^2 >= (1 - 16 u) r^2 - u.
        gain = 1 + 1.01 * self.store_error + 3.1 * self.sum_error + 17 * self.underflow
        squared = torch.addcmul(scores, norms, norms, value=-6.2 * self.sum_error).sub_(3.1 * self.underflow)
        slope = (1 - drift) / math.sqrt(gain)
        return squared.clamp_(0, (4 * _MAX_NORM) ** 2).sqrt_().mul_(slope).sub_(norms, alpha=2 * drift)

    def covering_score(self, scores: Tensor, norms: Tensor, drift: float) -> Tensor:
        """A score whose `lowest_distance` exceeds the true distance of any point that scores ``scores``."""
        root = scores.clamp_min(0).sqrt()
        gap = root - self.lowest_distance(scores, norms, drift)
        return (1.001 * root + 2.1 * gap).square()


def _sums_halves_in_float32() -> bool:
    """Whether ``bmm(out_dtype=)`` works. It refuses float16 accumulation, and ROCm's CK library."""
    cuda = torch.backends.cuda
    return not cuda.matmul.allow_fp16_accumulation and not (
        torch.version.hip and str(cuda.preferred_blas_library()).endswith("Ck")
    )


class Products:
    """Scores of facing rows against table rows, summed in float32 or better."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, device="cpu")

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        """``(batch, m, n)`` scores, valid until the next call."""
        if left.device.type != "cpu":
            # Asked for a float16 result, cuBLAS may also add partial sums in float16.
            with torch.autocast("cpu" if left.is_meta else left.device.type, enabled=False):
                if left.dtype == torch.float16 and _sums_halves_in_float32():
                    return torch.bmm(left, right.mT, out_dtype=torch.float32)
                # TF32 holds every float16.
                wide = torch.promote_types(left.dtype, torch.float32)
                return left.to(wide) @ right.to(wide).mT
        # Faulting in the pages of a new tile would take longer than filling it. Autocast leaves `out` alone.
        shape = (*left.shape[:2], right.shape[1])
        if self._buffer.dtype != left.dtype or len(self._buffer) < math.prod(shape):
            self._buffer = empty_like(left, [math.prod(shape) * 5 // 4])
        scores = self._buffer[: math.prod(shape)].view(shape)
        if len(left) == 1:
            torch.mm(left[0], right[0].T, out=scores[0])
            return scores
        return torch.bmm(left, right.mT, out=scores)
