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
    errors = []
    for bad in (X * math.nan, X[:, :3], X.flatten()):
        with pytest.raises(ValueError, match=r"NaN|shape|features") as error:
            DimensionLoss(2)(bad if rank == 0 else X, process_group=group)
        errors.append(str(error.value))
    return loss.detach(), model.module.weight.grad, pointwise, logged.dimension, probed, errors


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
        assert "NaN" in result[5][0]
    assert results[0][4] == pytest.approx(torchid.probe(model, X[:70]).dimensions)
