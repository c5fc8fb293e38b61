import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import torchid
from torchid.nn import DimensionAccumulator, DimensionLoss, IntrinsicDimension


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def accumulate(batches, **settings):
    accumulator = DimensionAccumulator(**settings)
    for batch in batches:
        accumulator.update(batch)
    return accumulator


def test_it_estimates_the_rows_that_it_saw(device):
    Z, accumulator = normal(10, 60, 5).to(device), DimensionAccumulator(whiten=True)
    mask = Z[..., 0] < 1
    expected = float(torchid.estimate(Z[mask]).dimension)
    for part, real in zip(Z.where(mask[..., None], math.nan).split(3), mask.split(3), strict=True):
        accumulator.update(part, real)
        part.zero_()
    result = accumulator.compute()
    assert (result.n_points, result.dimension) == (int(mask.sum()), pytest.approx(expected, rel=0.01))
    assert float(result.whitened.dimension) == pytest.approx(5, rel=0.1)
    accumulator.reset()
    with pytest.raises(ValueError, match="call update first"):
        accumulator.compute()


def test_the_sample_is_uniform_and_ignores_order_batches_and_repeats():
    Z = normal(5000, 4)
    one = accumulate([Z], max_points=500).compute()
    other = accumulate([*Z.flip(0).split(37), Z[:0], Z.numpy()], max_points=500).compute()
    assert (one.n_points, one.dimension, one.interval) == (500, other.dimension, other.interval)
    assert torch.tensor(one.inputs // 1000).bincount().tolist() == pytest.approx([100] * 5, abs=30)
    assert set(accumulate([Z], max_points=500, random_state=1).compute().inputs) != set(one.inputs)


def test_the_budget_limits_the_sample():
    with torchid.memory_budget(2**18):
        accumulator = accumulate(normal(2000, 64).split(100))
    assert 2**18 / 4 < accumulator.compute().n_points * 64 * 4 < 2**18 / 3


def test_update_does_not_wait_for_the_device():
    with FakeTensorMode():
        accumulator = accumulate([torch.empty(20, 4, device="meta")])
    assert accumulator._reservoir.parts[0].keys.device.type == "meta"


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="shape"):
        accumulate([normal(5)])
    with pytest.raises(ValueError, match="width changed"):
        accumulate([normal(5, 3), normal(5, 4)])


def test_it_takes_estimators_and_a_metric():
    Z = normal(400, 5)
    result = accumulate(Z.split(50), estimator=[torchid.MLE(), torchid.TwoNN()], metric="cosine").compute()
    assert result.dimension == pytest.approx(float(torchid.MLE(metric="cosine").fit(Z).dimension_))
    assert result.others["TwoNN"].dimension == pytest.approx(
        float(torchid.TwoNN(metric="cosine").fit(Z).dimension_)
    )


def test_the_metric_joins_a_collection_and_stays_bounded():
    from torchmetrics import MetricCollection

    Z, metrics = normal(1500, 4), MetricCollection({"id": torchid.nn.DimensionMetric(max_points=200)})
    for batch in Z.split(100):
        own = metrics(batch)["id"]
    assert own.item() == pytest.approx(float(torchid.TwoNN().fit(batch).dimension_))
    assert sum(map(len, metrics["id"].points)) <= 400
    expected = accumulate([Z], max_points=200, estimator=torchid.TwoNN()).compute().dimension
    assert metrics.compute()["id"].item() == pytest.approx(expected)
    metrics.reset()
    metrics.update(Z[:300].view(3, 100, 4), Z[:300, 0].view(3, 100) > 0)
    assert metrics.compute()["id"].item() == pytest.approx(
        float(torchid.TwoNN().fit(Z[:300][Z[:300, 0] > 0]).dimension_)
    )


def test_the_metric_estimates_from_the_rows_of_all_ranks():
    Z = normal(300, 4)
    metric = torchid.nn.DimensionMetric(
        dist_sync_fn=lambda own, group: [own, Z[100:]], distributed_available_fn=lambda: True
    )
    metric.update(Z[:100])
    assert metric.compute().item() == pytest.approx(float(torchid.TwoNN().fit(Z).dimension_))
    assert sum(map(len, metric.points)) == 100


SHARDS = [slice(0, 70), slice(70, 70), slice(70, 200)]


def encoder():
    model = torch.nn.Linear(6, 5, bias=False)
    model.weight.data = normal(5, 6, seed=1)
    return model


def on_rank(rank, group):
    X = normal(200, 6)[SHARDS[rank]]
    model = torch.nn.parallel.DistributedDataParallel(encoder(), process_group=group)
    Z = model(X)
    loss = DimensionLoss(2)(Z, X[:, 0] < 1, process_group=group)
    loss.backward()
    pointwise = IntrinsicDimension(pointwise=True)(X, process_group=group)
    logged = accumulate([X] if len(X) else [], max_points=100).compute(group)
    probed = torchid.probe(model, X).dimensions if rank == 0 else None
    for bad in (X[:, :3], X.flatten()):
        with pytest.raises(ValueError, match=r"shape|features"):
            DimensionLoss(2)(bad if rank == 0 else X, process_group=group)
    return loss.detach(), model.module.weight.grad, pointwise, logged.dimension, probed


def test_ranks_with_uneven_and_empty_shards_equal_one_process(run_ranks):
    X, model = normal(200, 6), encoder()
    loss = DimensionLoss(2)(model(X), X[:, 0] < 1)
    loss.backward()
    pointwise, logged = IntrinsicDimension(pointwise=True)(X), accumulate([X], max_points=100).compute()
    results = run_ranks(on_rank, 3)
    for shard, result in zip(SHARDS, results, strict=True):
        torch.testing.assert_close(
            result[:4], (loss.detach(), model.weight.grad, pointwise[shard], logged.dimension)
        )
    assert results[0][4] == pytest.approx(torchid.probe(model, X[:70]).dimensions)
