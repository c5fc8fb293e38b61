"""Every public estimator, set up small, with data that it can fit. A new one joins the tests by itself."""

import numpy as np
from sklearn.base import BaseEstimator

import torchid

_SMALL = {
    "k": 5,
    "k1": 2,
    "k2": 5,
    "shape": (3, 3),
    "n_nodes": 4,
    "n_components": 2,
    "n_chains": 2,
    "n_sweeps": 8,
}

NAMES = [
    name
    for name in torchid.__all__
    if isinstance(getattr(torchid, name), type) and issubclass(getattr(torchid, name), BaseEstimator)
]


def small(name, **settings):
    estimator = getattr(torchid, name)()
    wanted = _SMALL | {"random_state": 0} | settings
    return estimator.set_params(**{key: wanted[key] for key in wanted.keys() & estimator.get_params().keys()})


def data_for(name, n_points=120):
    rng = np.random.default_rng(0)
    if name == "BID":
        return rng.integers(2, size=(n_points, 24))
    if name == "Lattice":
        return rng.integers(8, size=(n_points, 3))
    return rng.normal(size=(n_points, 4)) * [3, 2, 1, 0.5]


def outputs(fitted, X):
    """What a user can get from a fitted estimator: its public attributes, and its answers for ``X``."""
    results = {name: value for name, value in vars(fitted).items() if name[0] != "_" and name[-1] == "_"}
    for method in ("transform", "predict", "predict_proba", "project", "pseudotime"):
        if hasattr(fitted, method):
            results[method] = getattr(fitted, method)(X)
    return results
