"""Squared distances as one matrix product in a cheap precision, with bounds on its error."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchid.memory import chunks
from torchid.numerics import median

# Rounded points have norms below this, so that their squares stay inside float16.
_MAX_NORM = 128.0
_NORM_PIECES = 3
_ALIGNMENT = 8
_CENTRE_SAMPLE = 64


@dataclass(frozen=True)
class Frame:
    """The origin ``(batch, 1, features)`` and the scale ``(batch, 1, 1)`` under which points are rounded."""

    origin: Tensor
    scale: Tensor

    @classmethod
    def around(cls, points: Tensor, queries: Tensor, mask: Tensor | None) -> "Frame":
        """A frame centred on the points, in which they and the queries fit."""
        step = max(1, points.shape[1] // _CENTRE_SAMPLE, min(points.shape[1] // 5, 64))
        sample = points[:, ::step]
        if mask is not None:
            # Masked rows go to either end in turn.
            present = mask[:, ::step, None]
            sample = sample.where(present, ((~present).cumsum(1) % 2 - 0.5) * math.inf)
        # A median, because a far outlier would drag a mean, and with it every point's precision, away.
        origin = median(sample, 1).nan_to_num(posinf=0.0, neginf=0.0)
        reach = _reach(points, origin)
        if queries is not points:
            reach = torch.maximum(reach, _reach(queries, origin))
        power = (_MAX_NORM / reach).log2().floor().clamp(max=math.log2(torch.finfo(points.dtype).max) - 2)
        return cls(origin, power.exp2().to(points.dtype))

    def place(self, points: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The points' coordinates in this frame. Centring and the cast each round once."""
        return (points - self.origin.to(torch.promote_types(points.dtype, dtype))).mul_(self.scale).to(dtype)


def _reach(points: Tensor, origin: Tensor) -> Tensor:
    corner = torch.maximum(points.amax(1, keepdim=True) - origin, origin - points.amin(1, keepdim=True))
    return torch.linalg.vector_norm(corner, dim=-1, keepdim=True, dtype=torch.float64)


@dataclass(frozen=True)
class Rounded:
    """Points rounded to a cheap dtype, laid out as ``[x, pieces of |x|^2, ones]``.

    ``table`` is ``(batch, points, columns)``, and ``norms`` holds the ``(batch, points, 1)`` norms of the
    rounded points. Rounding moved no point by more than ``drift * norm + underflow``.
    """

    table: Tensor
    norms: Tensor
    drift: Tensor
    n_features: int

    @classmethod
    def of(cls, points: Tensor, frame: Frame, dtype: torch.dtype, spare_rows: int = 0) -> "Rounded":
        """Round ``(batch, points, features)``, and add rows that are infinitely far from everything."""
        n_clouds, n_points, n_features = points.shape
        wide = torch.promote_types(dtype, torch.float32)
        width = -(-(n_features + 2 * _NORM_PIECES) // _ALIGNMENT) * _ALIGNMENT
        table = points.new_empty(n_clouds, n_points + spare_rows, width, dtype=dtype)
        table[:, :, n_features:] = 0
        table[:, n_points:, :n_features] = 0
        norms = points.new_empty(n_clouds, n_points, 1, dtype=wide)
        drift = torch.full_like(norms[:, :1], 2 * torch.finfo(wide).eps)
        moved = torch.zeros_like(norms)
        for rows in chunks(n_points, 12 * n_clouds * n_features, points.device):
            exact = frame.place(points[:, rows], wide)
            table[:, rows, :n_features] = exact
            rounded = table[:, rows, :n_features].to(wide)
            norms[:, rows] = torch.linalg.vector_norm(rounded, dim=-1, keepdim=True)
            if dtype != wide:
                moved[:, rows] = torch.linalg.vector_norm(exact.sub_(rounded), dim=-1, keepdim=True)
        rest = norms.square()
        for piece in range(n_features, n_features + (1 if dtype == wide else _NORM_PIECES)):
            table[:, :n_points, piece : piece + 1] = rest
            rest = rest - table[:, :n_points, piece : piece + 1]
        table[:, n_points:, n_features] = math.inf
        table[:, :, n_features + _NORM_PIECES : n_features + 2 * _NORM_PIECES] = 1
        if dtype != wide:
            underflow = _underflow(dtype, n_features)
            drift += 1.01 * ((moved - underflow) / (norms + underflow)).amax(1, keepdim=True).clamp_min(0)
        return cls(table, norms, drift, n_features)

    def facing(self, rows: Tensor) -> Tensor:
        """Rows of a table as ``[-2 x, ones, pieces]``: their product with a table is a squared distance."""
        x, pieces, ones, padding = rows.tensor_split(
            [self.n_features + step * _NORM_PIECES for step in range(3)], -1
        )
        return torch.cat([-2 * x, ones, pieces, padding], -1)

    @property
    def sum_error(self) -> float:
        """A product of x and y is off by at most ``sum_error * (|x| + |y|)^2`` before it is stored."""
        # Twice the textbook bound: it also covers the norms' own sums, and tensor cores, which truncate.
        eps = torch.finfo(self.norms.dtype).eps
        return (self.table.shape[-1] + 4) * eps * (1.0 if self.table.is_cpu else 1.5)

    @property
    def store_error(self) -> float:
        """The relative error of storing a product."""
        return torch.finfo(self.table.dtype if self.table.is_cpu else self.norms.dtype).eps / 2

    @property
    def underflow(self) -> float:
        """The absolute error, of a point or a squared norm, from values too small for the dtype."""
        return _underflow(self.table.dtype, self.n_features)

    def lowest_distance(self, scores: Tensor, norms: Tensor, drift: Tensor) -> Tensor:
        """No point that scores ``scores`` or more with a query of norm ``norms`` is nearer than this.

        A nearer point has a norm of at most the query's plus sqrt(score), which bounds both errors.
        """
        scores = scores.clamp(0, (4 * _MAX_NORM) ** 2)
        span = 1.02 * (2 * norms + scores.sqrt())
        squared = scores * (1 - self.store_error) - self.sum_error * span.square() - 2 * self.underflow
        return squared.clamp_min(0).sqrt() - drift * span - 4 * self.underflow

    def covering_score(self, scores: Tensor, norms: Tensor, drift: Tensor) -> Tensor:
        """A score whose `lowest_distance` exceeds the true distance of any point that scores ``scores``."""
        root = scores.clamp_min(0).sqrt()
        gap = root - self.lowest_distance(scores, norms, drift)
        return (1.001 * root + 2.1 * gap).square()


def _underflow(dtype: torch.dtype, n_features: int) -> float:
    info = torch.finfo(dtype)
    step = info.tiny * info.eps if dtype == torch.float16 else math.sqrt(info.tiny)
    return step * math.sqrt(n_features)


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
            self._buffer = left.new_empty(math.prod(shape) * 5 // 4)
        scores = self._buffer[: math.prod(shape)].view(shape)
        if len(left) == 1:
            torch.mm(left[0], right[0].T, out=scores[0])
            return scores
        return torch.bmm(left, right.mT, out=scores)
