"""The scanpy-style tools, on an AnnData that is written and read back."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import torchid
from torchid import anndata as tools

anndata = pytest.importorskip("anndata")


@pytest.fixture
def cells():
    """A line of 150 cells that leaves a five-dimensional cloud of 150."""
    rng = np.random.default_rng(0)
    X = np.zeros((300, 6), np.float32)
    X[:150, 0], X[150:, 1:] = rng.uniform(4, 20, 150), rng.normal(size=(150, 5))
    obs = pd.DataFrame({"kind": pd.Categorical(np.repeat(["line", "cloud"], 150))}).rename("cell {}".format)
    return anndata.AnnData(scipy.sparse.csr_matrix(X), obs)


def written_and_read(adata, folder, **options):
    adata.write_h5ad(folder / "cells.h5ad")
    return anndata.read_h5ad(folder / "cells.h5ad", **options)


def test_every_tool_survives_a_file(cells, tmp_path, device):
    X = cells.X.toarray()
    assert tools.dimension(cells, device=device) is None
    tools.segments(cells, device=device)
    tools.elastic_map(cells, shape=(5, 4), trimming_radius=None, device=device)
    tools.tree(cells, n_nodes=8, device=device)
    cells = written_and_read(cells, tmp_path)
    tools.pseudotime(cells, root=("kind", "cloud"))
    cells = written_and_read(cells, tmp_path)

    assert cells.uns["dimension"]["dimension"] == torchid.estimate(X, device=device).dimension
    assert list(cells.obs["segment"].cat.categories) == ["0", "1"]
    assert list(cells.obs["segment"]) == ["0"] * 150 + ["1"] * 150
    assert cells.obs["segment_dimension"].iloc[[0, -1]].tolist() == pytest.approx([1, 5], rel=0.2)
    emap = torchid.ElasticMap((5, 4), device=device)
    np.testing.assert_array_equal(cells.obsm["X_elastic_map"], emap.fit_transform(X))
    assert cells.uns["elastic_map"]["params"]["shape"].tolist() == [5, 4]
    tree = torchid.PrincipalTree(8, device=device).fit(X)
    np.testing.assert_array_equal(cells.obs["tree_branch"].astype(int), tree.predict(X))
    root = cells.uns["pseudotime"]["params"]["root"]
    np.testing.assert_allclose(cells.obs["pseudotime"], tree.pseudotime(X, root), atol=1e-6)
    assert np.corrcoef(cells.obs["pseudotime"][:150], X[:150, 0])[0, 1] > 0.999


def test_representations_keys_and_copies(cells):
    cells.obsm["X_pca"], cells.layers["doubled"] = cells.X[:, :2].toarray(), 2 * cells.X
    changed = tools.tree(cells, n_nodes=4, key_added="small", copy=True)
    assert not cells.uns
    assert list(cells.obs) == ["kind"]
    assert changed.uns["small"]["nodes"].shape == (4, 2)
    for rep in ("X", "doubled"):
        tools.tree(cells, n_nodes=4, use_rep=rep, key_added=rep)
    np.testing.assert_allclose(cells.uns["doubled"]["nodes"], 2 * cells.uns["X"]["nodes"], atol=1e-9)


def test_a_backed_file_and_scanpys_root_cell(cells, tmp_path):
    cells.uns["iroot"] = last = int(cells.X[:, 0].argmax())
    backed = written_and_read(cells, tmp_path, backed="r")
    tools.tree(backed, n_nodes=6)
    tools.pseudotime(backed)
    backed.file.close()
    assert backed.obs["pseudotime"].argmin() == last


def test_errors_say_what_to_do(cells):
    with pytest.raises(ValueError, match="use_rep must be one of"):
        tools.dimension(cells, use_rep="X_umap")
    with pytest.raises(ValueError, match=r"Run torchid\.anndata\.tree"):
        tools.pseudotime(cells, root=0)
    tools.tree(cells, n_nodes=4)
    for root, cause in [(None, "iroot"), (4, "0 to 3"), (("kind", "stem"), "No cell has 'stem'")]:
        with pytest.raises(ValueError, match=cause):
            tools.pseudotime(cells, root)
    with pytest.raises(ValueError, match="fitted to 6 features"):
        tools.pseudotime(cells[:, :3].copy(), 0)
