"""The bounds that the certificate rests on, checked on every pair."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from tests.neighbors.truth import all_distances, array, curved
from torchid.neighbors.backends.cells import Cells
from torchid.neighbors.backends.rounding import Frame, Products, Rounded
from torchid.neighbors.select import smallest


@pytest.fixture(params=["coarse", "fine"])
def dtype(request, device):
    dtypes = (torch.bfloat16, torch.float32) if device.type == "cpu" else (torch.float16, torch.float64)
    return dtypes[request.param == "fine"]


@given(
    seed=st.integers(0, 2**16), n_features=st.sampled_from([1, 30, 3000]), spread=st.sampled_from([0, 1, 8])
)
def test_no_pair_is_nearer_than_its_floor(dtype, device, seed, n_features, spread):
    X = curved(64, 3, n_features, seed) * np.exp(spread * np.random.default_rng(seed).normal(size=(64, 1)))
    points = torch.tensor(X, device=device)[None]
    frame = Frame.around(points, points, None)
    rounded = Rounded.of(points, frame, dtype)
    scores = Products()(rounded.facing(rounded.table), rounded.table).to(rounded.norms.dtype)
    floors = array(rounded.lowest_distance(scores, rounded.norms, rounded.drift) * frame.unit)[0]
    truth = all_distances(X, X)
    assert (floors <= truth).all()
    assert floors.max() > 0.97 * truth.max()


def test_cells_keep_every_point_within_the_radius(dtype, device):
    points = torch.tensor(curved(1500, 3, 10), device=device)[None]
    rounded = Rounded.of(points, Frame.around(points, points, None), dtype)
    cells = Cells(rounded, 30)
    table = all_distances(rounded.table[0, :, :10], rounded.table[0, :, :10])
    radii = np.sort(table)[:, 5]
    everyone = torch.arange(1500, device=device)
    reach = cells.reach(rounded, everyone, cells.home, torch.tensor(radii).to(rounded.norms))
    for rows, columns in zip(cells.members(cells.home), cells.within(reach), strict=True):
        needed = np.flatnonzero((table <= radii[:, None])[rows.cpu().numpy()].any(0))
        assert np.isin(needed, array(columns)).all()
        assert len(columns) < 500


@pytest.mark.parametrize("shape", [(3, 50), (40, 4096), (2, 2**17), (2, 70_001)])
def test_smallest_equals_a_sort(shape, dtype, device):
    scores = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    values, columns = smallest(scores, 7)
    assert torch.equal(values, scores.sort().values[:, :7])
    assert torch.equal(scores.gather(1, columns), values)
    assert (columns.sort().values.diff() > 0).all()
