"""Each binary format gives the same table, and none is unpickled."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from torchid.io import ReadOptions, read

X = np.random.default_rng(0).normal(size=(24, 4)).astype(np.float32)
LABELS = np.arange(24) % 3
FRAME = pd.DataFrame(X, columns=[*"abcd"]).assign(label=LABELS)


def write_parquet(path):
    pytest.importorskip("pyarrow")
    FRAME.rename("row {}".format).to_parquet(path)


def write_vectors(path):
    pytest.importorskip("pyarrow")
    pd.DataFrame({"embedding": list(X), "label": LABELS}).to_parquet(path)


def write_excel(path):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["a cover sheet"]}).to_excel(book, sheet_name="cover")
        FRAME.to_excel(book, sheet_name="data", startrow=2, startcol=1)


def write_safetensors(path):
    pytest.importorskip("safetensors.numpy").save_file({"embeddings": X, "label": LABELS}, path)


def write_h5ad(path):
    cells = pd.DataFrame({"label": pd.Categorical(LABELS)}).rename("cell {}".format)
    pytest.importorskip("anndata").AnnData(scipy.sparse.csr_matrix(X), cells).write_h5ad(path)


WRITERS = {
    "a.npz": lambda path: np.savez(path, data=X, label=LABELS, settings=np.zeros(2)),
    "a.pt": lambda path: torch.save({"z": torch.tensor(X, requires_grad=True), "y": LABELS.tolist()}, path),
    "tuple.pt": lambda path: torch.save((torch.tensor(X), torch.tensor(LABELS)), path),
    "a.parquet": write_parquet,
    "vectors.parquet": write_vectors,
    "a.xlsx": write_excel,
    "a.safetensors": write_safetensors,
    "a.h5ad": write_h5ad,
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(tmp_path, name):
    WRITERS[name](tmp_path / name)
    table = read(tmp_path / name, ReadOptions())
    np.testing.assert_allclose(table.values, X, rtol=1e-6)
    assert table.labels.tolist() == list(map(str, LABELS))


@pytest.mark.parametrize("name", [*WRITERS, "a.npy", "a.csv.gz"])
def test_a_damaged_file_is_a_value_error(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04 not what its name says")
    with pytest.raises(ValueError, match=r"\w"):
        read(tmp_path / name, ReadOptions())


def test_npy_stays_on_disk(tmp_path):
    np.save(tmp_path / "a.npy", X.T)
    table = read(tmp_path / "a.npy", ReadOptions(transpose=True))
    assert isinstance(table.values, np.memmap)
    np.testing.assert_array_equal(table.values, X)


def test_columns_of_an_array(tmp_path):
    np.save(tmp_path / "a.npy", np.c_[np.arange(24), X, LABELS])
    table = read(tmp_path / "a.npy", ReadOptions(label="6"))
    np.testing.assert_array_equal(table.values, X)
    assert table.unused == {"1": "a row counter or identifier", "6": "the labels"}
    assert table.labels.tolist() == list(map(str, LABELS))


def test_bfloat16_and_sparse(tmp_path):
    torch.save(torch.tensor(X).bfloat16(), tmp_path / "a.pt")
    np.testing.assert_allclose(read(tmp_path / "a.pt", ReadOptions()).values, X, rtol=2**-8)
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(X))
    np.testing.assert_array_equal(read(tmp_path / "a.npz", ReadOptions()).values, X)


def test_several_matrices_need_a_key(tmp_path):
    np.savez(tmp_path / "a.npz", train=X, test=X[:5])
    with pytest.raises(ValueError, match="--key: train, test"):
        read(tmp_path / "a.npz", ReadOptions())
    assert len(read(tmp_path / "a.npz", ReadOptions(key="test")).values) == 5


def test_more_than_two_axes_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", X.reshape(24, 2, 2))
    with pytest.raises(ValueError, match=r"\(24, 2, 2\)"):
        read(tmp_path / "a.npy", ReadOptions())


class Touch:
    """Leaves a file behind if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pt"])
def test_nothing_is_unpickled(tmp_path, name):
    objects = np.array([[Touch(tmp_path / "ran")]])
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", X=objects)
    torch.save(objects[0, 0], tmp_path / "a.pt")
    with pytest.raises(ValueError, match=r"pickl|Python objects"):
        read(tmp_path / name, ReadOptions())
    assert not (tmp_path / "ran").exists()
