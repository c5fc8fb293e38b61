"""The preparation of counts against a dense float64 computation, and against simulated truth."""

import numpy as np
import pytest
import scipy.sparse
from scipy.stats import poisson, spearmanr

import torchid
from tests.cli.counts import lineage_counts
from torchid.io import is_counts, reduce_counts

COUNTS, TIME = lineage_counts(500, 600)


@pytest.fixture(scope="module")
def reduction():
    return reduce_counts(COUNTS, n_genes=200, n_components=5)


def test_the_components_are_those_of_a_dense_computation(reduction):
    counts = COUNTS.toarray().astype(float)
    depths = counts.sum(1, keepdims=True) / np.median(counts.sum(1))
    scaled = (counts / depths)[:, reduction.genes]
    np.testing.assert_allclose(reduction.expression(COUNTS, True).toarray(), np.log1p(scaled), rtol=1e-5)
    residuals = np.log1p(scaled)
    for k in range(1, 250):
        residuals -= poisson.pmf(k, depths * scaled.mean(0)) * np.log1p(k / depths)
    left, values, _ = np.linalg.svd(residuals - residuals.mean(0), full_matrices=False)
    expected, scores = (left * values)[:, :3], reduction.transform(COUNTS)[:, :3]
    # The baselines are interpolated between depths.
    np.testing.assert_allclose(scores * np.sign((scores * expected).sum(0)), expected, atol=0.03)


def test_the_genes_that_change_are_kept_and_depth_is_no_component(reduction):
    assert np.isin(np.arange(60), reduction.genes).mean() > 0.75
    scores = reduction.transform(COUNTS).T
    assert abs(spearmanr(scores[0], TIME)[0]) > 0.9
    assert max(abs(spearmanr(score, COUNTS.sum(1))[0]) for score in scores) < 0.3


def test_any_storage_and_any_subset_give_the_same_places(reduction, tmp_path):
    torchid.save(reduction, tmp_path / "a")
    expected = reduction.transform(COUNTS)[:7]
    for counts in (
        COUNTS[:7].toarray(),
        scipy.sparse.coo_matrix(COUNTS[:7]),
        COUNTS[:7].tocsc().astype("f8"),
    ):
        np.testing.assert_allclose(torchid.load(tmp_path / "a").transform(counts), expected, atol=1e-5)


def test_what_is_not_counts(reduction):
    assert is_counts(COUNTS.astype("f4"))
    assert not any(map(is_counts, [COUNTS.log1p(), -COUNTS, COUNTS[:, :20], COUNTS > 0, COUNTS * np.nan]))
    with pytest.raises(ValueError, match="can't be negative"):
        reduce_counts(-COUNTS)
    with pytest.raises(ValueError, match="600 were fitted"):
        reduction.transform(COUNTS[:, 1:])
