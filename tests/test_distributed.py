"""Ranks that are given different things either get the single-process result or all raise."""

import numpy as np
import pytest
import torch

import torchid
from torchid import memory

X = np.random.default_rng(0).normal(size=(400, 4)) * 1000
X[:200] = X[:200].round()
MASK = np.r_[np.ones(200, bool), X[200:, 0] > 0]


def refusals(rank, group, shard):
    def knn(*args, **settings):
        return lambda: torchid.knn(*args, **settings, process_group=group)

    def fit(estimator, data=shard):
        return lambda: estimator.fit(data, process_group=group)

    return [
        ("no gradient", knn(torch.tensor(shard, requires_grad=rank == 1), 3)),
        ("agree on k: rank 0 has 0, rank 1 3", knn(shard, 3 * rank)),
        ("agree on metric", knn(shard, 3, ["cosine", "euclidean"][rank])),
        ("agree on period", knn(shard, 3, period=np.full(4, 1e4 + rank))),
        ("agree on having queries", knn(shard, 3, queries=[None, shard][rank])),
        ("agree on k", fit(torchid.MLE(5 + rank))),
        ("agree on the estimator", fit([torchid.MLE(), torchid.TwoNN()][rank])),
        ("agree on max_queries", fit(torchid.TwoNN(max_queries=[None, 100][rank]))),
        ("separate query", fit(torchid.TwoNN(), torchid.knn(shard, 3, queries=[None, shard][rank]))),
        ("agree on shape", fit(torchid.ElasticMap((4 + rank, 4)))),
        ("agree on init", fit(torchid.PrincipalPoints(3, init=shard[:3]))),
        ("agree on n_components", fit(torchid.Hidalgo(2 + rank))),
        ("agree on n_components", fit(torchid.ParetoMixture(2 + rank))),
    ]


def on_unlike_shards(rank, group):
    rows = slice(200 * rank, 200 * rank + 200)
    shard, mask = X[rows], MASK[rows] if rank else None
    for message, call in refusals(rank, group, shard):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "capacity", lambda device: [2**40, 1000][rank])
        with pytest.raises((MemoryError, ValueError), match="would need"):
            torchid.knn(shard, 3, process_group=group)

    def dimension(data, **more):
        return torchid.TwoNN().fit(data, **more).dimension_

    queries = X[:5].astype("fd"[rank])
    return {
        "integers": dimension(shard if rank else shard.astype(int), process_group=group),
        "neighbours within a shard": dimension(torchid.knn(shard, 5), process_group=group),
        "neighbours on one rank": dimension(
            [torchid.knn(shard, 5, process_group=group), shard][rank], process_group=group
        ),
        "masked": dimension(shard, mask=mask, process_group=group),
        "alone": dimension(torchid.knn(shard, 5, process_group=group)),
        "asked": torchid.knn(shard.astype("f"), 3, queries=queries, process_group=group).indices,
    }


def test_unlike_ranks(run_ranks):
    for found, shard in zip(run_ranks(on_unlike_shards, 2), np.split(X, 2), strict=True):
        np.testing.assert_array_equal(found.pop("asked"), torchid.knn(X, 3, queries=X[:5]).indices)
        data = dict.fromkeys(found, X) | {"masked": X[MASK], "alone": shard}
        assert found == pytest.approx({name: torchid.TwoNN().fit(data[name]).dimension_ for name in found})
