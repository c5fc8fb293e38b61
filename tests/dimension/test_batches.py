"""Lists of ragged clouds, and batches in which some clouds are too short."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import torchid
from tests.estimators import data_for
from torchid.dimension import TiesError

NAMES = "TwoNN MLE Gride Decimation MOM TLE ESS CorrInt DANCo FisherS KNNGraph PH LocalPCA PCA Lattice"
G = data_for("TwoNN", 150)


@pytest.mark.parametrize("name", [*NAMES.split(), pytest.param("BID", marks=pytest.mark.slow)])
def test_a_ragged_list_equals_a_loop(name, device):
    X, estimator = data_for(name, 500), getattr(torchid, name)(device=device)
    clouds = [X[:125], X[125:185], X[185:300], X[300:360]]
    alone = [vars(estimator.fit(cloud)).copy() for cloud in clouds]
    estimator.fit(clouds)
    np.testing.assert_allclose(estimator.dimension_, [own["dimension_"] for own in alone], rtol=1e-9)
    for index, own in enumerate(alone):
        for key in own.keys() & {"dimension_pw_", "log_ratios_", "interval_", "explained_variance_"}:
            np.testing.assert_allclose(getattr(estimator, key)[index], own[key], rtol=1e-9)
        if "scales_" in own:
            np.testing.assert_allclose(estimator.scales_[index].dimensions, own["scales_"].dimensions)


@settings(max_examples=10)
@given(sizes=st.lists(st.integers(0, 40), min_size=1, max_size=5), masked=st.booleans())
@pytest.mark.filterwarnings("ignore:Clouds? .* too few")
def test_short_clouds_are_nan_and_leave_the_others_alone(sizes, masked, device):
    sizes, mle = [*sizes, 30], torchid.MLE(8, device=device)
    expected = [mle.fit(G[:size]).dimension_ if size > 8 else np.nan for size in sizes]
    if masked:
        mle.fit(np.stack([G[:40]] * len(sizes)), mask=np.arange(40) < np.array(sizes)[:, None])
    else:
        mle.fit([G[:size] for size in sizes])
    np.testing.assert_allclose(mle.dimension_, expected, rtol=1e-9)
    assert [np.isnan(values).all() for values in mle.dimension_pw_] == [size <= 8 for size in sizes]


def test_the_warning_names_the_short_cloud_and_tensors_stay_tensors(device):
    X = torch.tensor(G, device=device)
    with pytest.warns(UserWarning, match="Cloud 1 has too few distinct rows for Gride"):
        found = torchid.Gride().fit(torch.stack([X, X[:2].repeat(75, 1)]))
    assert (
        found.dimension_.isnan().tolist() == found.scales_.dimensions.isnan().all(1).tolist() == [False, True]
    )
    with pytest.warns(UserWarning, match="Clouds 0, 2 have"):
        assert torchid.PCA().fit([X[:1], X, X[:0]]).dimension_.device == device
    with pytest.raises(ValueError, match="at least 21"):
        torchid.MLE().fit([X[:5], X[:6]])


def test_a_small_cloud_does_not_lower_the_k_of_the_others(device):
    mom = torchid.MOM(device=device)
    expected = [mom.fit(G).dimension_, mom.fit(G[:6]).dimension_]
    np.testing.assert_allclose(
        mom.fit(np.stack([G, G]), mask=np.arange(150) < [[150], [6]]).dimension_, expected
    )


def test_an_error_gives_the_clouds_number_in_the_list():
    grid = np.indices((9, 9, 1, 1)).reshape(4, -1).T * 1.0
    with pytest.raises(TiesError, match="In cloud 2: "):
        torchid.TwoNN().fit([G[:20], G[:81], grid])
    with pytest.raises(ValueError, match="a value for each of their rows"):
        torchid.TwoNN().fit([G[:20], G[:81]], groups=[range(20)])


def test_ph_on_short_clouds_hardly_depends_on_the_seed(device):
    clouds = [torchid.datasets.random_manifold(40 + i, 10, 64, random_state=i).to(device) for i in range(30)]
    first, second = (torchid.PH(random_state=seed).fit(clouds).dimension_.cpu() for seed in (0, 1))
    assert np.corrcoef(first, second)[0, 1] > 0.9
