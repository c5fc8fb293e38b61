"""Files of one or several arrays. None is unpickled."""

import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from torchid.io.columns import from_array, from_frame
from torchid.io.table import ReadOptions, Table, listing

_VECS = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}


def read_npy(path: Path, options: ReadOptions) -> Table:
    """NumPy's array, memory-mapped."""
    values = np.lib.format.open_memmap(path, mode="r")
    if values.dtype.names:
        return from_frame(pd.DataFrame(values, index=range(1, len(values) + 1)), options)
    return from_array(values, None, pd.DataFrame(), options)


def read_npz(path: Path, options: ReadOptions) -> Table:
    """NumPy's archive, or SciPy's sparse matrix."""
    arrays = {}
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        if {"format", "shape", "data"} <= set(archive):
            return from_array(scipy.sparse.load_npz(path), None, pd.DataFrame(), options)
        for name in archive:
            try:
                arrays[name] = archive[name]
            except ValueError as error:
                options.notes.append(f"Skipped the array {name!r}: {error}.")
    return from_arrays(arrays, options)


def read_torch(path: Path, options: ReadOptions) -> Table:
    """A tensor, or a sequence or dictionary of them."""
    import torch

    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            "The file is damaged, or holds more than tensors and would need unpickling."
        ) from None
    if isinstance(content, list | tuple):
        content = {f"item{i}": item for i, item in enumerate(content)}
    return from_arrays(content if isinstance(content, dict) else {"X": content}, options)


def read_safetensors(path: Path, options: ReadOptions) -> Table:
    """Named tensors."""
    from safetensors.torch import load_file

    return from_arrays(load_file(path), options)


def read_matlab(path: Path, options: ReadOptions) -> Table:
    """MATLAB's variables. Version 7.3 is HDF5, with the axes reversed."""
    from scipy.io import matlab

    if matlab.matfile_version(path)[0] < 2:
        return from_arrays(matlab.loadmat(path, simplify_cells=True), options, hidden="__")
    import h5py

    with h5py.File(path) as file:
        arrays = {name: np.asarray(item).T.squeeze() for name, item in _leaves(file, "#")}
    return from_arrays({name: item for name, item in arrays.items() if item.dtype != object}, options)


def read_vecs(path: Path, options: ReadOptions) -> Table:
    """The vectors of search benchmarks, each after its length."""
    width, kind = int(np.fromfile(path, "<i4", 1)[0]), np.dtype(_VECS[path.suffix.lower()])
    if width > 0 and path.stat().st_size % (4 + width * kind.itemsize) == 0:
        rows = np.memmap(path, [("length", "<i4"), ("vector", kind, (width,))], "r")
        if (rows["length"] == width).all():
            return from_array(rows["vector"], None, pd.DataFrame(), options)
    raise ValueError(f"The file is cut short, or its vectors are not all of the first one's length, {width}.")


def from_arrays(arrays: Mapping[Any, Any], options: ReadOptions, hidden: str = "\0") -> Table:
    """One matrix of a collection, with the vectors and lists that have a value for each of its points."""
    named = dict(_leaves(arrays, hidden))
    matrices = [name for name, item in named.items() if getattr(item, "ndim", 1) > 1] or list(named)
    matrices += [options.key] if options.key in named and options.key not in matrices else []
    key = options.choose(matrices, ["X"] if "X" in matrices else matrices, "array")
    values = _numpy(named[key])
    length = values.shape[-1:] if options.transpose else values.shape[:1]
    vectors = {name: _numpy(item) for name, item in named.items() if name not in matrices}
    extras = {name: item for name, item in vectors.items() if item.shape == length}
    if others := [name for name in vectors if name not in extras]:
        options.notes.append(f"Skipped what has no value for each point: {listing(others)}.")
    return from_array(values, None, pd.DataFrame(extras), options)


def _leaves(group: Mapping[Any, Any], hidden: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays and lists in nested mappings, by their paths, but for names that start with ``hidden``."""
    for name, item in group.items():
        if str(name).startswith(hidden):
            continue
        if isinstance(item, Mapping):
            yield from _leaves(item, hidden, f"{prefix}{name}/")
        elif getattr(item, "ndim", 0) or type(item) is list:
            yield f"{prefix}{name}", item


def _numpy(values: Any) -> Any:
    if scipy.sparse.issparse(values):
        return values
    if not hasattr(values, "detach"):
        return np.asarray(values)
    from torchid.inputs import as_tensor, float_type

    tensor = as_tensor(values).detach()
    return (tensor.to(float_type(tensor.dtype)) if tensor.is_floating_point() else tensor).numpy()
