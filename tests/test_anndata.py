"""The scanpy-style tools, on an AnnData that is written and read back."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.decomposition import PCA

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
    tree = torchid.PrincipalGraph(8, device=device).fit(X)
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
    copied = tools.tree(backed, n_nodes=6, copy=True)
    assert (copied.isbacked, list(backed.obs)) == (False, ["kind"])
    tools.tree(backed, n_nodes=6)
    tools.pseudotime(backed)
    backed.file.close()
    assert backed.obs["pseudotime"].argmin() == last


def test_without_x_the_widest_matrix_serves(cells, tmp_path):
    bare = anndata.AnnData(obs=cells.obs, obsm={"flat": np.ones((300, 2)), "latent": cells.X.toarray()})
    for adata in (bare, written_and_read(bare, tmp_path, backed="r")):
        assert tools.dimension(adata, copy=True).uns["dimension"]["params"]["use_rep"] == "latent"


def test_groups_are_passed_on():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 4)).repeat(2, 0) + 0.1 * rng.normal(size=(300, 4))
    adata = anndata.AnnData(X, {"donor": np.arange(300) // 2})
    tools.segments(adata, groups="donor", n_components=1, merge_repeats=False)
    assert adata.uns["segment"]["dimensions"] == pytest.approx([4], rel=0.2)
    tools.dimension(adata, groups="donor", merge_repeats=False)
    for key in ("segment", "dimension"):
        assert "group" in " ".join(adata.uns[key]["notes"])


@pytest.fixture(scope="module")
def fork():
    """Raw counts of very unequal depth. The first 20 genes rise with time, and the next 40 in one fate."""
    rng = np.random.default_rng(0)
    time, side = 2 * rng.random(600), rng.integers(2, size=600)
    logs = np.zeros((600, 300))
    logs[:, :60] = 2.5 * np.c_[time.clip(0, 1), (time - 1).clip(0)[:, None] * np.eye(2)[side]].repeat(20, 1)
    counts = rng.poisson(np.exp(logs) * rng.lognormal(0.5, 0.4, (600, 1)))
    kind = np.where(time < 0.3, "stem", np.where(time < 1, "middle", np.where(side, "Mono/DC", "Ery")))
    obs = pd.DataFrame({"kind": pd.Categorical(kind), "time": time}).rename("cell {}".format)
    adata = anndata.AnnData(
        scipy.sparse.csr_matrix(counts), obs, pd.DataFrame(index=[f"g{i}" for i in range(300)])
    )
    tools.tree(adata, n_pcs=10)
    tools.pseudotime(adata, ("kind", "stem"))
    tools.fates(adata, labels="kind")
    tools.trends(adata, labels="kind")
    return adata


def test_raw_counts_give_time_fates_and_genes_that_survive_a_file(fork, tmp_path):
    adata = written_and_read(fork, tmp_path)
    assert (adata.uns["tree"]["shape"], adata.uns["tree"]["nodes"].shape[1]) == ("tree", 10)
    assert "Raw counts" in adata.uns["tree"]["notes"][0]
    assert np.corrcoef(adata.obs["pseudotime"], adata.obs["time"])[0, 1] > 0.97
    assert sorted(adata.obsm["fates"]) == ["Ery", "Mono|DC"]
    assert adata.obsm["fates"]["Ery"][(adata.obs["kind"] == "Ery") & (adata.obs["time"] > 1.5)].min() > 0.99
    table = adata.varm["trends"]
    assert set(table.nlargest(40, "branch_effect").index) == set(adata.var_names[20:60])
    assert set(table["lineage"].iloc[20:40]) == {"Ery"}
    assert table["q_value"].iloc[:60].max() < 1e-6
    np.testing.assert_allclose(
        tools.get_trends(adata[:, 5:9]).table["effect"], table["effect"][5:9], rtol=1e-5
    )


def test_an_edited_or_new_tree_leaves_nothing_stale(fork):
    graph, X = tools.get_tree(fork)
    edited = tools.set_tree(fork, pruned := graph.prune(X, min_share=0.4), copy=True)
    np.testing.assert_array_equal(tools.get_tree(edited)[0].nodes_, pruned.nodes_)
    assert edited.obs["tree_branch"].nunique() == 1
    for adata in (edited, tools.tree(fork, n_nodes=8, n_pcs=5, copy=True)):
        assert list(adata.obs) == ["kind", "time", "tree_branch", "tree_node"]
        assert (list(adata.uns), list(adata.varm), "fates" in adata.obsm) == (["tree"], [], False)
    assert "pseudotime" in tools.tree(fork, n_nodes=8, n_pcs=5, key_added="other", copy=True).obs


def test_a_second_sample_is_prepared_as_the_first_was(fork):
    sample = anndata.AnnData(fork.X[:40, ::-1], var=fork.var[::-1])
    tools.apply_tree(sample, fork)
    tools.pseudotime(sample, fork.uns["pseudotime"]["params"]["root"])
    np.testing.assert_allclose(sample.obs["pseudotime"], fork.obs["pseudotime"][:40], atol=1e-4)
    with pytest.raises(ValueError, match="lacks 1 of the reference's genes, such as 'g299'"):
        tools.apply_tree(sample[:, 1:].copy(), fork)


def test_a_second_samples_own_components_are_not_taken_for_the_references(fork):
    def with_pca(X):
        pca = PCA(8, svd_solver="full").fit(X)
        return anndata.AnnData(X, obsm={"X_pca": pca.transform(X)}, varm={"PCs": pca.components_.T})

    logs = np.log1p(1000 * fork.X.toarray() / fork.X.sum(1).A)
    reference, sample = with_pca(logs), with_pca(logs[:40])
    tools.tree(reference, n_pcs=4, start=(fork.obs["kind"] == "stem").to_numpy())
    tools.apply_tree(sample, reference)
    for adata in (reference, sample):
        tools.pseudotime(adata)
    np.testing.assert_allclose(sample.obs["pseudotime"], reference.obs["pseudotime"][:40], atol=1e-6)
    reference.obsm["X_pca"][::2] += 5
    with pytest.raises(ValueError, match="not its X times"):
        tools.apply_tree(sample, reference)


def test_a_tree_of_nodes_and_edges_alone_still_gives_pseudotime():
    adata = anndata.AnnData(np.c_[np.linspace(0, 2, 21), np.zeros(21)])
    nodes, edges = np.array([[0.0, 0], [2, 0], [1, 0]]), np.array([[0, 2], [1, 2]])
    adata.uns["tree"] = {"params": {"use_rep": "X"}, "nodes": nodes, "edges": edges}
    tools.pseudotime(adata, 1)
    np.testing.assert_allclose(adata.obs["pseudotime"], 2 - adata.X[:, 0], atol=1e-9)


def test_figures(fork):
    adata = tools.elastic_map(fork, shape=(4, 4), n_pcs=5, copy=True)
    assert {"root", "Ery", "Mono/DC"} <= {text.get_text() for text in tools.plot_tree(adata, "kind").texts}
    assert tools.plot_metro(adata, "g3").figure.axes[1].get_ylabel() == "g3"
    assert tools.plot_map(adata, "time").figure.axes[1].get_ylabel() == "time"
    assert tools.plot_gene(adata, "g25").get_ylabel() == "g25"
    assert [text.get_text() for text in tools.plot_trends(adata, ["g25"]).get_yticklabels()] == ["g25"]
    plt.close("all")


def test_errors_say_what_to_do(cells):
    with pytest.raises(ValueError, match="use_rep must be one of"):
        tools.dimension(cells, use_rep="X_umap")
    with pytest.raises(ValueError, match=r"Run torchid\.anndata\.tree"):
        tools.pseudotime(cells, root=0)
    with pytest.raises(ValueError, match=r"scanpy\.pp\.pca"):
        tools.tree(cells, n_pcs=3)
    tools.tree(cells, n_nodes=4)
    for root, cause in [(None, "iroot"), (4, "0 to 3"), (("kind", "stem"), "No cell has 'stem'")]:
        with pytest.raises(ValueError, match=cause):
            tools.pseudotime(cells, root)
    with pytest.raises(ValueError, match="fitted to 6 features"):
        tools.pseudotime(cells[:, :3].copy(), 0)
