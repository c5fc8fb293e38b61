"""scikit-learn's contract, over every public estimator."""

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from packaging.version import parse as parse_version
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import torchid
from tests.estimators import NAMES, data_for, small

TRANSFORMERS = [name for name in NAMES if hasattr(getattr(torchid, name), "transform")]
# A few sweeps are enough for the contract, but not to converge.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


FITS_OF_REAL_NUMBERS = """
    dict_unchanged dont_overwrite_parameters dtype_object estimator_sparse_array estimator_sparse_matrix
    estimator_sparse_tag estimators_dtypes estimators_fit_returns_self estimators_nan_inf
    estimators_overwrite_params estimators_pickle f_contiguous_array_estimator fit2d_1feature
    fit2d_predict1d fit_check_is_fitted fit_idempotent fit_score_takes_y methods_sample_order_invariance
    methods_subset_invariance n_features_in n_features_in_after_fitting pipeline_consistency
    positive_only_tag_during_fit readonly_memmap_input
"""
EXPECTED_FAILURES = {
    "BID": {f"check_{name}": "the check can't supply bits" for name in FITS_OF_REAL_NUMBERS.split()},
}
if parse_version(sklearn.__version__) >= parse_version("1.10"):
    EXPECTED_FAILURES["Lattice"] = {"check_positive_only_tag_during_fit": "the check supplies fractions"}


def answer(fitted):
    return next(
        getattr(fitted, name) for name in ("dimension_", "dimensions_", "nodes_") if hasattr(fitted, name)
    )


def test_every_family_is_covered():
    assert {"TwoNN", "Hidalgo", "BNPHidalgo", "ElasticMap", "PrincipalTree"} <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_check_estimator(name):
    expected = EXPECTED_FAILURES.get(name, {})
    results = check_estimator(small(name), expected_failed_checks=expected, on_skip=None, on_fail=None)
    assert {check["check_name"]: check["exception"] for check in results if check["status"] == "failed"} == {}
    assert {check["check_name"] for check in results if check["status"] == "xfail"} == set(expected)
    assert sum(check["status"] in ("passed", "xfail") for check in results) >= 35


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
