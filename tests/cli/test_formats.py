"""Each binary format gives the same table, and none is unpickled."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import torch

from torchid.io import read

X = np.random.default_rng(0).normal(size=(24, 4)).astype(np.float32)
LABELS = np.arange(24) % 3
FRAME = pd.DataFrame(X, columns=[*"abcd"]).assign(label=LABELS)
VECTORS = pd.DataFrame({"embedding": X.tolist(), "label": LABELS})


def dense(values):
    return values.toarray() if scipy.sparse.issparse(values) else values


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["run/embeddings"], file["run/label"], file["seed"] = X, LABELS.astype("S"), 3


def write_matlab_73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["X"], file["label"] = X.T, LABELS[None].astype(float)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\x02IM")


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
    "a.h5": write_hdf5,
    "a.mat": lambda path: scipy.io.savemat(path, {"data": {"X": X, "label": LABELS}, "n": 24}),
    "v73.mat": write_matlab_73,
    "a.feather": lambda path: pytest.importorskip("pyarrow") and FRAME.to_feather(path),
    "records.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "columns.json": lambda path: FRAME.to_json(path),
    "split.json": lambda path: FRAME.to_json(path, orient="split"),
    "table.json": lambda path: FRAME.to_json(path, orient="table"),
    "object.json": lambda path: path.write_text(
        json.dumps({"v": X.tolist(), "label": LABELS.tolist(), "n": 1})
    ),
    "records.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "vectors.jsonl.gz": lambda path: VECTORS.to_json(path, orient="records", lines=True),
    "vectors.csv": lambda path: VECTORS.to_csv(path, index=False),
    "a.csv.zip": lambda path: FRAME.to_csv(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_formats(tmp_path, name):
    WRITERS[name](tmp_path / name)
    table = read(tmp_path / name)
    np.testing.assert_allclose(dense(table.values), X, rtol=1e-6)
    assert table.labels.tolist() == list(map(str, LABELS))


@pytest.mark.parametrize("name", [*WRITERS, "a.npy", "a.csv.gz"])
def test_a_damaged_file_is_a_value_error(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04\0 not what its name says")
    with pytest.raises(ValueError, match=r"\w"):
        read(tmp_path / name)


def test_npy_stays_on_disk(tmp_path):
    np.save(tmp_path / "a.npy", X.T)
    table = read(tmp_path / "a.npy", transpose=True)
    assert isinstance(table.values, np.memmap)
    np.testing.assert_array_equal(table.values, X)


def test_columns_of_an_array(tmp_path):
    np.save(tmp_path / "a.npy", np.c_[np.arange(24), X, LABELS])
    table = read(tmp_path / "a.npy", label="6")
    np.testing.assert_array_equal(table.values, X)
    assert table.unused == {"1": "a row counter or identifier", "6": "the labels"}
    assert table.labels.tolist() == list(map(str, LABELS))


def test_bfloat16_and_sparse(tmp_path):
    torch.save(torch.tensor(X).bfloat16(), tmp_path / "a.pt")
    np.testing.assert_allclose(read(tmp_path / "a.pt").values, X, rtol=2**-8)
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csr_array(X))
    np.testing.assert_array_equal(read(tmp_path / "a.npz").values.toarray(), X)


def test_several_matrices_need_a_key(tmp_path):
    np.savez(tmp_path / "a.npz", train=X, test=X[:5])
    with pytest.raises(ValueError, match="--key: train, test"):
        read(tmp_path / "a.npz")
    assert len(read(tmp_path / "a.npz", key="test").values) == 5


def test_more_than_two_axes_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", X.reshape(24, 2, 2))
    with pytest.raises(ValueError, match=r"\(24, 2, 2\)"):
        read(tmp_path / "a.npy")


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
        read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


BARE = {
    "a.mtx": lambda path: scipy.io.mmwrite(path, scipy.sparse.coo_array(X)),
    "a.fvecs": lambda path: np.c_[np.full(24, 4, np.int32).view(np.float32), X].tofile(path),
    "arrays.jsonl": lambda path: path.write_text("".join(f"{row}\n" for row in X.tolist())),
    "arrays.txt": lambda path: path.write_text("".join(f"{row}\n" for row in X.tolist())),
    "indented.json": lambda path: path.write_text(json.dumps(X.tolist(), indent=2)),
}


@pytest.mark.parametrize("name", BARE)
@pytest.mark.parametrize(("ending", "packer"), [("", None), (".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_matrices_under_any_compression(tmp_path, name, ending, packer):
    BARE[name](path := tmp_path / name)
    if packer:
        (tmp_path / (name + ending)).write_bytes(packer.compress(path.read_bytes()))
    np.testing.assert_allclose(dense(read(tmp_path / (name + ending)).values), X, rtol=1e-6)


def test_standard_input(monkeypatch):
    np.save(array := io.BytesIO(), X)
    for content, format in [(FRAME.to_csv().encode(), None), (array.getvalue(), "npy")]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        np.testing.assert_allclose(read("-", format=format).values, X, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.rds", X.tobytes(), "format is unknown"),
        ("a.fvecs", np.int32(4).tobytes() + X[0, :3].tobytes(), "cut short"),
        ("a.jsonl", b"[1, 2]\n[3, 4]\n[5]\n", "Row 3 has 1 values"),
        ("a.jsonl", b"[1, 2]\n[3, 4] [5, 6]\n", "not valid JSON.*line 2"),
        ("a.jsonl", b'{"v": [1.5, 2]}\n{"v": [3, 4]}\n{"v": [5]}', "Row 3, column 'v' has 1 values"),
    ],
)
def test_refusals_name_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / name)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "float16", "float64"])
def test_vectors_of_any_type_go_before_the_scalars_beside_them(tmp_path, dtype):
    pytest.importorskip("pyarrow")
    values = (np.abs(X) * 30).astype(dtype)
    pd.DataFrame({"v": [None, *values[1:]], "a": X[:, 0], "b": X[:, 1]}).to_parquet(
        path := tmp_path / "a.parquet"
    )
    table = read(path)
    np.testing.assert_array_equal(table.values, np.r_[np.full((1, 4), np.nan), values[1:]])
    assert table.unused == {"a": "beside the vectors", "b": "beside the vectors"}
    assert read(path, columns="a,b").unused == {"v": "lists or records"}


def test_cell_ranger_folder_keeps_genes_and_accounts_for_antibodies(tmp_path):
    counts = np.random.default_rng(0).poisson(1, (3, 5))
    scipy.io.mmwrite(tmp_path / "GSM1_matrix.mtx", scipy.sparse.coo_array(counts))
    (tmp_path / "GSM1_barcodes.tsv").write_text("".join(f"AC{i}-1\n" for i in range(5)))
    features = "E1\tNA\tGene Expression\nE2\tSox2\tGene Expression\nCD3\tCD3\tAntibody Capture\n"
    (tmp_path / "GSM1_features.tsv").write_text(features)
    table = read(tmp_path)
    np.testing.assert_array_equal(table.values.toarray(), counts[:2].T)
    assert (table.columns, table.unused) == (["NA", "Sox2"], {"CD3": "Antibody Capture"})
    assert (table.names[4], table.single_cell) == ("AC4-1", True)


def test_cell_ranger_files_agree_with_each_other(data_dir):
    folder, packed = read(data_dir / "tenx"), read(data_dir / "tenx.h5")
    assert folder.values.shape == (1107, 507)
    assert (folder.values != packed.values).nnz == 0
    assert (folder.columns, folder.names.tolist()) == (packed.columns, packed.names.tolist())


def test_anndata_without_x(tmp_path):
    cells = pd.DataFrame(index=[f"c{i}" for i in range(24)])
    pytest.importorskip("anndata").AnnData(obs=cells, obsm={"X_scvi": X}).write_h5ad(tmp_path / "a.h5ad")
    np.testing.assert_array_equal(read(tmp_path / "a.h5ad").values, X)


def test_reading_does_not_import_torch(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv")
    script = "import sys, torchid.io; torchid.io.read(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.csv"], check=True)
