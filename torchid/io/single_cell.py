"""Cells by genes: Cell Ranger's folders and HDF5 files, and AnnData. Other HDF5 and Matrix Market too."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from torchid.io.arrays import from_arrays
from torchid.io.columns import from_array
from torchid.io.table import ReadOptions, Table, listing

_GENES = "Gene Expression"


def matrix_in(folder: Path) -> Path:
    """The Matrix Market file of a Cell Ranger folder."""
    found = sorted(path for pattern in ("*matrix.mtx", "*matrix.mtx.gz") for path in folder.glob(pattern))
    if not found:
        raise ValueError("This is a folder, and it has no matrix.mtx as Cell Ranger's have.")
    if len({path.name.removesuffix(".gz") for path in found}) > 1:
        raise ValueError(f"The folder has several matrices. Name one: {listing([p.name for p in found])}.")
    return found[0]


def read_matrix_market(path: Path, options: ReadOptions) -> Table:
    """A matrix. With barcodes and genes beside it, under the same prefix, it is Cell Ranger's."""
    from scipy.io import mmread

    prefix = path.name.removesuffix(".gz").removesuffix(".mtx").removesuffix("matrix")

    def beside(*kinds: str) -> pd.DataFrame | None:
        names = (f"{prefix}{kind}.tsv{packing}" for kind in kinds for packing in ("", ".gz"))
        file = next((file for name in names if (file := path.with_name(name)).exists()), None)
        return file and pd.read_csv(file, sep="\t", header=None, dtype=str, keep_default_na=False)

    matrix, barcodes, features = mmread(path, spmatrix=False), beside("barcodes"), beside("features", "genes")
    if barcodes is None and features is None:
        return from_array(matrix, None, pd.DataFrame(), options)
    if barcodes is None or features is None:
        raise ValueError(
            f"The matrix has no {prefix}{'barcodes' if barcodes is None else 'features'}.tsv beside it."
        )
    return _from_10x(matrix, barcodes[0], features.get(1, features[0]), features.get(2), options)


def read_hdf5(path: Path, options: ReadOptions) -> Table:
    """AnnData, Cell Ranger's matrix, or any other arrays."""
    import h5py

    with h5py.File(path) as file:
        if "obs" in file and "var" in file:
            return _read_anndata(path, options)
        # Cell Ranger 2 has a group for each genome, and later versions one named "matrix".
        groups = [name for name in file if f"{name}/barcodes" in file and f"{name}/indptr" in file]
        if not groups:
            return from_arrays(file, options)
        group = file[options.choose(groups, groups, "genome")]
        parts = tuple(group[name][:] for name in ("data", "indices", "indptr"))
        barcodes, genes, kinds = (
            group[name].asstr("utf-8")[:] if name in group else None
            for name in (
                "barcodes",
                "features/name" if "features" in group else "gene_names",
                "features/feature_type",
            )
        )
        return _from_10x(
            scipy.sparse.csc_array(parts, tuple(group["shape"][:])), barcodes, genes, kinds, options
        )


def _from_10x(matrix: Any, barcodes: Any, features: Any, kinds: Any, options: ReadOptions) -> Table:
    if matrix.shape != (len(features), len(barcodes)):
        raise ValueError(
            f"The matrix has the shape {matrix.shape}, but there are {len(features):,} features and "
            f"{len(barcodes):,} barcodes."
        )
    kinds = np.asarray([_GENES] * len(features) if kinds is None else kinds, dtype=object)
    # Antibodies and guides are counted on another scale than genes.
    others = kinds != _GENES if _GENES in kinds and not options.columns else np.zeros(len(kinds), bool)
    cells = pd.DataFrame({"barcode": np.asarray(barcodes)})
    reasons = {int(i): kinds[i] for i in np.flatnonzero(others)}
    table = from_array(matrix.T, list(features), cells, replace(options, transpose=False), reasons)
    return replace(table, single_cell=True)


def _read_anndata(path: Path, options: ReadOptions) -> Table:
    import anndata
    import h5py

    read_elem: Callable[[Any], Any] = anndata.io.read_elem
    with h5py.File(path) as file:
        places = {"X": "X"} if "X" in file and file["X"].attrs.get("encoding-type") != "null" else {}
        places |= {name: f"{group}/{name}" for group in ("layers", "obsm") for name in file.get(group, ())}
        places |= {"raw": "raw/X"} if "raw/X" in file else {}
        # scanpy's tools also work on the principal components where there are any.
        preferred = [name for name in ("X_pca", "X", "counts") if name in places][:1]
        place = places[options.choose(list(places), preferred or list(places), "matrix")]
        cells = read_elem(file["obs"]).reset_index(names="obs_names", allow_duplicates=True)

        def of_genes(place: str, options: ReadOptions) -> Table:
            names = list(read_elem(file["raw/var" if place == "raw/X" else "var"]).index)
            return replace(from_array(read_elem(file[place]), names, cells, options, {}), single_cell=True)

        if not place.startswith("obsm/"):
            return of_genes(place, options)
        matrix = read_elem(file[place])
        table = from_array(
            matrix.to_numpy() if isinstance(matrix, pd.DataFrame) else matrix, None, cells, options, {}
        )
        has_genes = "X" in places and read_elem(file["var"]).index.size and not options.transpose
        return replace(table, genes=of_genes("X", ReadOptions()) if has_genes else None)
