"""`save` and `load`: an archive of a JSON manifest and the arrays that it names."""

import io
import json
import os
import zipfile
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

import torchid
from torchid.files import staged
from torchid.inputs import Device, resolve_device
from torchid.sparse import SparseRows
from torchid.state import Storable
from torchid.storage.migration import PRIVATE_IN_VERSION_1, from_version_1

FORMAT_VERSION = 2
_MANIFEST = "torchid.json"
# A saved class is named by its part, and is exported by one of these packages of it.
_PACKAGES = (
    "neighbors",
    "dimension",
    "mixture",
    "elastic.maps",
    "elastic.graphs",
    "elastic.trajectories",
    "io",
    "nn",
)
_GENERATORS = (np.random.RandomState, np.random.Generator, torch.Generator)


def save(fitted: Any, path: str | os.PathLike[str]) -> None:
    """Write a fitted estimator, or a result such as that of `estimate`, to one file.

    The file appears whole or not at all, and replaces any file of that name.

    Parameters
    ----------
    fitted : estimator, result or dict
        One of torchid's own, or a dictionary of those, arrays, numbers and text.
        Those that can judge new rows by their neighbours hold the data, and so does
        their file.
    path : str or path-like
        The file to write.

    Examples
    --------
    >>> import torchid
    >>> fitted = torchid.TwoNN().fit(torchid.datasets.random_manifold(200))
    >>> torchid.save(fitted, "fit.torchid")
    >>> bool(torchid.load("fit.torchid").dimension_ == fitted.dimension_)
    True
    """
    for value in fitted.values() if isinstance(fitted, dict) else [fitted]:
        if isinstance(value, BaseEstimator):
            check_is_fitted(value)
    writer = _Writer()
    manifest = {
        "version": FORMAT_VERSION,
        "torchid": torchid.__version__,
        "content": writer.encode(fitted, "dict")
        if isinstance(fitted, dict)
        else writer.encode_object(fitted, type(fitted).__name__),
    }
    path = Path(path)
    with staged(path.parent) as stage, zipfile.ZipFile(stage / path.name, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, indent=1, allow_nan=False))
        for name, array in writer.arrays.values():
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, _as_array(array), allow_pickle=False)


def load(path: str | os.PathLike[str], device: Device = "cpu") -> Any:
    """Read what `save` wrote, in this release or an earlier one.

    Only torchid's own classes are built, and no code from the file runs.

    Parameters
    ----------
    path : str or path-like
        The file.
    device : str or torch.device, default="cpu"
        Where its tensors go, wherever it was fitted.

    Returns
    -------
    estimator or result
        What was saved.

    Examples
    --------
    >>> import torchid
    >>> fitted = torchid.TwoNN().fit(torchid.datasets.random_manifold(200))
    >>> torchid.save(fitted, "fit.torchid")
    >>> bool(torchid.load("fit.torchid").dimension_ == fitted.dimension_)
    True
    """
    target = resolve_device(device, torch.empty(0))
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                manifest = json.loads(archive.read(_MANIFEST))
                if manifest["version"] <= FORMAT_VERSION:
                    reader, content = _Reader(archive, target, manifest["version"]), manifest["content"]
                    return reader.decode(content if "dict" in content else {"object": content})
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # zipfile, json and NumPy each fail on damage in their own ways.
            raise ValueError(f"{path} is damaged, or is not a torchid file: {error}") from error
    raise ValueError(
        f"{path} has format version {manifest['version']}, from a newer torchid; torchid "
        f"{torchid.__version__} reads up to version {FORMAT_VERSION}. Upgrade torchid to load it."
    )


def _storable_class(name: str) -> type[Storable] | None:
    """The class that files call ``part.Class``."""
    part, _, own = name.partition(".")
    for package in (import_module(f"torchid.{path}") for path in _PACKAGES if path.split(".")[0] == part):
        kind = getattr(package, own) if own in package.__all__ else None
        if isinstance(kind, type) and issubclass(kind, Storable):
            return kind
    return None


def _as_array(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().cpu()
    # NumPy has no bfloat16; the manifest keeps the tensor's own dtype.
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy()


class _Writer:
    """Turns values into JSON, and collects the arrays that the JSON names."""

    def __init__(self) -> None:
        self.arrays: dict[int, tuple[str, Any]] = {}

    def encode_object(self, value: Any, where: str) -> dict[str, Any]:
        kind = type(value)
        part = kind.__module__.removeprefix("torchid.").partition(".")[0]
        name = f"{part}.{kind.__name__}"
        if _storable_class(name) is not kind:
            raise TypeError(
                f"{where} is a {kind.__module__}.{kind.__qualname__}, which can't be saved without pickle: "
                "only torchid's own estimators and results can."
            )
        state = value._state()
        return {"name": name, "state": {key: self.encode(state[key], f"{where}.{key}") for key in state}}

    def encode(self, value: Any, where: str) -> Any:
        match value:
            case np.generic():
                return {"scalar": self._store(value)}
            case float() if not np.isfinite(value):
                return {"float": repr(value)}
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self.encode(item, where) for item in value]
            case tuple() if type(value) is tuple:
                return {"tuple": self.encode(list(value), where)}
            case dict():
                return {"dict": self.encode([list(item) for item in value.items()], where)}
            case np.ndarray() if value.dtype == object:
                return {"objects": self.encode(value.tolist(), where)}
            case np.ndarray():
                return {"array": self._store(value)}
            case SparseRows():
                return {"rows": self.encode([value.tocsr(), value.graph, tuple(value.shape)], where)}
            case scipy.sparse.sparray() | scipy.sparse.spmatrix():
                rows = value.tocsr()
                return {"sparse": self.encode([rows.data, rows.indices, rows.indptr, rows.shape], where)}
            case torch.Tensor():
                return {"tensor": [self._store(value), self.encode(value.dtype, where)]}
            case torch.dtype():
                return {"dtype": str(value).removeprefix("torch.")}
            case torch.device():
                return {"device": str(value)}
            case _ if isinstance(value, _GENERATORS):
                return None
        return {"object": self.encode_object(value, where)}

    def _store(self, array: Any) -> str:
        return self.arrays.setdefault(id(array), (f"{len(self.arrays)}.npy", array))[0]


class _Reader:
    """Turns the manifest's JSON back into values."""

    def __init__(self, archive: zipfile.ZipFile, device: torch.device, version: int) -> None:
        self._device, self._version = device, version
        # Reading a member whole checks its CRC before NumPy trusts the shape in its header.
        self._array = cache(lambda name: np.load(io.BytesIO(archive.read(name)), allow_pickle=False))

    def decode_object(self, name: str, state: dict[str, Any]) -> Any:
        values = {key: self.decode(value) for key, value in state.items()}
        if self._version == 1:
            values = from_version_1(name, values)
            if name in PRIVATE_IN_VERSION_1:
                return values
        kind = _storable_class(name)
        if kind is None:
            raise ValueError(f"torchid {torchid.__version__} has no class {name!r}")
        if values.get("device") is not None:
            values["device"] = str(self._device)
        return kind._from_state(values)

    def decode(self, value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self.decode(item) for item in value]
            case {"scalar": name}:
                return self._array(name)[()]
            case {"float": text}:
                return float(text)
            case {"tuple": list(items)}:
                return tuple(self.decode(items))
            case {"dict": list(pairs)}:
                return dict(self.decode(pairs))
            case {"objects": items}:
                return np.array(self.decode(items), dtype=object)
            case {"array": name}:
                return self._array(name)
            case {"rows": [matrix, graph, shape]}:
                return SparseRows(self.decode(matrix), graph).reshape(self.decode(shape))
            case {"sparse": [*arrays, shape]}:
                matrix = scipy.sparse.csr_array(tuple(self.decode(arrays)), self.decode(shape))
                matrix.check_format()  # SciPy's kernels trust the indices.
                return matrix
            case {"tensor": [name, dtype]}:
                return torch.from_numpy(self._array(name)).to(self._device, self.decode(dtype))
            case {"dtype": name} if isinstance(vars(torch).get(name), torch.dtype):
                return getattr(torch, name)
            case {"device": _}:
                return self._device
            case {"object": fields}:
                return self.decode_object(**fields)
        raise ValueError(f"unknown entry {str(value)[:60]}")
