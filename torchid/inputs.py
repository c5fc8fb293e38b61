"""The one way in for data, and the way back out for results."""

import math
import numbers
import warnings
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from torchid.distributed import Group, gather_objects, raise_on_all_ranks
from torchid.memory import check_memory, chunks
from torchid.readback import check_on_host, read
from torchid.sparse import SparseRows, stored_values

type ArrayLike = Any
"""A NumPy array, tensor, data frame, SciPy sparse matrix or nested list."""
type Device = str | torch.device | None

_HOST = torch.device("cpu")
# On more rows than this, no work starts before they have been checked.
_SHORT_JOB = 2**15


@dataclass(frozen=True)
class Output:
    """Hands results back in the input's kind: tensors on its device, or NumPy (``device=None``)."""

    device: torch.device | None

    @classmethod
    def like(cls, X: ArrayLike) -> "Output":
        """The kind of ``X``. A `Neighbors` has the kind of its distances."""
        X = X if isinstance(X, Tensor) or hasattr(X, "__array__") else getattr(X, "distances", X)
        return cls(X.device if isinstance(X, Tensor) else None)

    def __call__(self, result: Any) -> Any:
        """Convert a tensor, or those in a dict or a dataclass. For NumPy, a 0-d tensor becomes a scalar."""
        if isinstance(result, dict):
            return {name: self(value) for name, value in result.items()}
        if is_dataclass(result) and not isinstance(result, type):
            return replace(result, **self(vars(result)))
        if not isinstance(result, Tensor):
            return result
        if isinstance(result, SparseRows):
            return result.tocsr() if self.device is None else result
        if self.device is not None:
            lacks_float64 = self.device.type == "mps" and result.dtype == torch.float64
            return (result.float() if lacks_float64 else result).to(self.device)
        return result.detach().cpu().numpy()[()]


def as_tensor(X: ArrayLike, name: str = "X") -> Tensor:
    """View any numeric input as a tensor of its own dtype, without a copy where possible.

    The result may share memory with ``X``, which may be read-only: never write to it. A sparse matrix becomes
    `SparseRows`. Apple's MPS lacks float64, so its tensors come to the CPU.
    """
    if isinstance(X, Tensor):
        return _usable_tensor(X, name)
    if scipy.sparse.issparse(X) and X.ndim == 2 and X.dtype.kind in "biuf":
        return SparseRows(X.astype(np.float64) if X.dtype.itemsize > 8 else X)
    refuse_containers(X, name)
    if scipy.sparse.issparse(X):
        check_memory(math.prod(X.shape) * X.dtype.itemsize, f"A dense copy of the sparse {name}", _HOST)
        X = X.toarray()
    elif hasattr(X, "select_dtypes"):
        X = _frame_values(X, name)
    elif isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(np.float64), np.nan)
    try:
        array = np.asarray(X)
        if array.dtype.kind in "OUS" or (array.dtype.kind == "f" and array.dtype.itemsize > 8):
            array = array.astype(np.float64)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must be real.")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {array.dtype}.")
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def _usable_tensor(X: Tensor, name: str) -> Tensor:
    if X.is_complex():
        raise ValueError(f"Complex data not supported: {name} must be real.")
    if X.device.type == "mps":
        X = X.cpu()
    if X.is_floating_point() and X.itemsize == 1:
        # Torch computes nothing in float8, and bfloat16 holds all its values.
        X = X.bfloat16()
    if X.layout == torch.strided:
        return X
    if not X.is_cpu or X.requires_grad or (X.ndim, X.dense_dim()) != (2, 0):
        return X.to_dense()
    entries = X.to_sparse_coo().coalesce()
    values = entries.values().to(float_type(X.dtype)).numpy()
    return SparseRows(scipy.sparse.coo_array((values, tuple(entries.indices().numpy())), tuple(X.shape)))


def refuse_containers(X: ArrayLike, name: str = "X") -> None:
    """Refuse an AnnData, or another library's neighbours, which would be misread as an array."""
    if hasattr(X, "obsm"):
        raise TypeError(
            f"{name} is an AnnData. Use the tools in torchid.anndata, or pass an array such as "
            "adata.obsm['X_pca']."
        )
    if (
        isinstance(X, tuple | list)
        and len(X) == 2
        and all(isinstance(part, np.ndarray | Tensor) and part.ndim == 2 for part in X)
    ):
        indices, distances = sorted(map(as_tensor, X), key=Tensor.is_floating_point)
        paired = (
            indices.shape == distances.shape and distances.is_floating_point() > indices.is_floating_point()
        )
        if paired and bool((distances.diff() >= 0).all() | (distances.diff() <= 0).all()):
            raise ValueError(
                f"{name} looks like the distances and indices of a neighbour search. Pass "
                "torchid.Neighbors.from_arrays(distances, indices)."
            )


def as_mask(mask: ArrayLike, points: Tensor) -> Tensor:
    """One boolean for each row of ``points``, on their device."""
    present = as_tensor(mask, "mask")
    if present.shape != points.shape[:-1]:
        raise ValueError(f"mask must have shape {tuple(points.shape[:-1])}; got {tuple(present.shape)}.")
    return present.to(points.device, torch.bool)


def _frame_values(frame: Any, name: str) -> np.ndarray:
    other = frame.select_dtypes(exclude=["number", "bool", "boolean"]).columns
    other = other.append(frame.select_dtypes(include="timedelta").columns)
    if len(other):
        raise ValueError(f"{name} has columns that are not numeric: {', '.join(map(repr, other[:5]))}.")
    values = frame.to_numpy()
    return frame.to_numpy(np.float64, na_value=np.nan) if values.dtype == object else values


def float_type(dtype: torch.dtype) -> torch.dtype:
    """The narrower of float32 and float64 that holds values of ``dtype``."""
    return torch.float32 if dtype == torch.float32 or dtype.itemsize <= 2 else torch.float64


def check_points(
    X: ArrayLike, *, batched: bool = False, allow_nan: bool = False, name: str = "X", group: Group = None
) -> Tensor:
    """Validate ``(points, features)`` data, or ``(..., points, features)`` if batched, where it lies.

    The tensor keeps its dtype, device and autograd history, so a memory-mapped file stays on disk. With a
    process group ``X`` is this rank's shard, which may have no rows; bad input on one rank raises on all.
    """
    with raise_on_all_ranks(group):
        points = as_tensor(X, name)
        if group is None or points.ndim != 2 or len(points):
            _validate(points, batched and group is None, allow_nan, name)
    if group is not None:
        shards = gather_objects((*points.shape, float_type(points.dtype)), group)
        if len({shard[1:] for shard in shards}) > 1 or not any(shard[0] for shard in shards):
            raise ValueError(
                f"The shards of {name} must agree in features and dtype, and one must have rows; "
                f"their (rows, features, dtype) are {shards}."
            )
    return points


def _validate(points: Tensor, batched: bool, allow_nan: bool, name: str) -> None:
    if points.ndim < 2 or (points.ndim > 2 and not batched):
        shapes = "(points, features) or (batch, points, features)" if batched else "(points, features)"
        raise ValueError(
            f"{name} must have shape {shapes}; got {tuple(points.shape)}. "
            "Reshape your data, with reshape(-1, 1) if it is a single feature."
        )
    if points.numel() == 0:
        raise ValueError(
            f"{name} is empty: it has {points.shape[-2]} sample(s) and {points.shape[-1]} feature(s) "
            f"(shape={tuple(points.shape)}) while a minimum of 1 is required."
        )

    def check(total: Tensor) -> None:
        if not math.isfinite(total):
            _refuse_bad_cell(points.detach(), allow_nan, name)

    # A sum is the cheapest pass that every NaN and inf survives; one that overflows only costs a closer look.
    if points.is_floating_point():
        check_on_host(check, stored_values(points).detach().sum())
    if points.shape[-2] > _SHORT_JOB:
        read()


def _refuse_bad_cell(points: Tensor, allow_nan: bool, name: str) -> None:
    rows = points.flatten(0, -2)
    if isinstance(rows, SparseRows):
        # An absent entry is no NaN, even in a graph.
        rows = SparseRows(rows.tocsr())
    for part in chunks(len(rows), 4 * rows.shape[1], rows.device):
        bad = rows[part].isinf() if allow_nan else ~rows[part].isfinite()
        if bad.any():
            row, column = divmod(int(bad.flatten().byte().argmax()), rows.shape[1])
            value = "NaN" if rows[part][row, column].isnan() else "inf"
            cloud, row = divmod(part.start + row, points.shape[-2])
            where = f" of cloud {cloud}" if points.ndim > 2 else ""
            raise ValueError(f"{name} contains {value} at row {row}, column {column}{where}.")


def as_points(
    X: ArrayLike,
    *,
    device: Device = None,
    batched: bool = False,
    allow_nan: bool = False,
    name: str = "X",
    group: Group = None,
) -> Tensor:
    """Validated, detached, contiguous float32 or float64 points on ``device`` (by default, where they are).

    The result may share memory with ``X``: never write to it.
    """
    points = check_points(X, batched=batched, allow_nan=allow_nan, name=name, group=group).detach()
    return points.to(resolve_device(device, points), float_type(points.dtype)).contiguous()


def resolve_device(device: Device, points: Tensor) -> torch.device:
    """The device to compute on: the one asked for, or else the data's."""
    if device is None:
        return points.device
    device = torch.device(device)
    if device.type == "mps":
        return _HOST
    if device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device={str(device)!r} was asked for, but torch finds no CUDA device.")
        if device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
    return device


def as_labels(labels: ArrayLike, n_points: int, device: torch.device) -> tuple[list[Any], Tensor]:
    """The distinct classes, and each point's ``(points,)`` index into them (-1 where it has none).

    Classes come in an ordered Categorical's order, or else in natural order: "2C" before "16C".
    """
    import pandas as pd
    from natsort import index_natsorted

    values = labels.detach().cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels, dtype=object)
    if values.shape != (n_points,):
        raise ValueError(f"labels must have shape ({n_points},); got {values.shape}.")
    codes, classes = pd.factorize(values)
    if getattr(getattr(labels, "dtype", None), "ordered", False):
        order = labels.dtype.categories.get_indexer(classes).argsort()
    else:
        order = np.array(index_natsorted(classes.tolist()), int)
    codes = np.append(order.argsort(), -1)[codes]
    return classes[order].tolist(), torch.as_tensor(codes, dtype=torch.int64, device=device)


def check_count(value: Any, name: str, minimum: int = 1) -> int:
    """Validate a whole-number setting."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")
    return int(value)


def check_number(
    value: Any, name: str, low: float = 0.0, high: float = math.inf, *, allow_low: bool = False
) -> float:
    """Validate a real setting in ``(low, high)``, or in ``[low, high)`` with ``allow_low``."""
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (low < number < high or (allow_low and number == low)):
        raise ValueError(f"{name} must lie in {'[' if allow_low else '('}{low:g}, {high:g}); got {value!r}.")
    return number


def check_choice(value: Any, name: str, choices: Any) -> None:
    """Validate a setting that names one of ``choices``."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
