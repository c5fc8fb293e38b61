"""scikit-learn's contract, over every public estimator."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import torchid
from tests.estimators import NAMES, data_for, small
from torchid.inputs import check_points

TRANSFORMERS = [name for name in NAMES if hasattr(getattr(torchid, name), "transform")]
# A few sweeps are enough for the contract, but not to converge.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class HashedBID(torchid.BID):
    """BID takes bits, and the checks have no way to supply any: this hashes each row to 64 of them."""

    def fit(self, X, y=None):
        points = check_points(X)
        waves = np.random.default_rng(0).normal(0, 9, (points.shape[1], 64))
        super().fit(np.sin(points.double().numpy() @ waves + 0.1) > 0)
        self._check_features(X, points, reset=True)
        return self


class PaddedBNPHidalgo(torchid.BNPHidalgo):
    """The sparse checks want two columns from any ``predict_proba``, and their data have one segment."""

    def predict_proba(self, X):
        probabilities = super().predict_proba(X)
        return np.pad(probabilities, [(0, 0), (0, max(0, 2 - probabilities.shape[1]))])


def answer(fitted):
    return next(
        getattr(fitted, name) for name in ("dimension_", "dimensions_", "nodes_") if hasattr(fitted, name)
    )


def test_every_family_is_covered():
    assert {"TwoNN", "Hidalgo", "BNPHidalgo", "ElasticMap", "PrincipalTree"} <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_check_estimator(name):
    estimator = small(name)
    kind = {"BID": HashedBID, "BNPHidalgo": PaddedBNPHidalgo}.get(name, type(estimator))
    results = check_estimator(kind(**estimator.get_params()), on_skip=None, on_fail=None)
    assert {check["check_name"]: check["exception"] for check in results if check["status"] == "failed"} == {}
    assert sum(check["status"] == "passed" for check in results) >= 35


@pytest.mark.parametrize("name", NAMES)
def test_a_clone_at_the_end_of_a_pipeline_of_frames(name, device):
    frame = pd.DataFrame(data_for(name)).add_prefix("x")
    estimator = small(name, device=str(device))
    pipeline = clone(make_pipeline(FunctionTransformer(lambda X: X.iloc[:, ::-1]), estimator)).fit(frame)
    assert list(pipeline[-1].feature_names_in_) == list(frame)[::-1]
    np.testing.assert_allclose(
        answer(pipeline[-1]), answer(estimator.fit(data_for(name)[:, ::-1])), atol=1e-9
    )
    assert not hasattr(clone(estimator), "n_features_in_")


@pytest.mark.parametrize("name", NAMES)
def test_torch_defaults_do_not_reach_a_fit(name):
    """A tensor made without a device lands on the default one, which here holds no numbers."""
    expected = answer(small(name).fit(data_for(name)))
    with torch.device("meta"), torch.autocast("cpu"):
        np.testing.assert_array_equal(answer(small(name).fit(data_for(name))), expected)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_set_output(name, device):
    frame = pd.DataFrame(data_for(name)).add_prefix("x").rename("row {}".format)
    estimator = small(name, device=str(device))
    result = make_pipeline(clone(estimator)).set_output(transform="pandas").fit_transform(frame)
    assert list(result.index) == list(frame.index)
    assert list(result) == [f"{name.lower()}{i}" for i in range(result.shape[1])]
    np.testing.assert_allclose(result, estimator.fit_transform(frame.to_numpy()), atol=1e-9)


def test_grid_search_through_a_map_finds_the_curved_one():
    t = np.random.default_rng(0).uniform(0, 4.5, 200)
    pipeline = make_pipeline(torchid.ElasticMap(12, topology="line"), LinearRegression())
    search = GridSearchCV(pipeline, {"elasticmap__stiffness": [1e6, 0.1]}, cv=2).fit(
        np.c_[np.cos(t), np.sin(t)], t
    )
    assert search.best_params_ == {"elasticmap__stiffness": 0.1}
    assert search.best_score_ > 0.99
