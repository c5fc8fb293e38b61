"""What a user can get from a loaded object, as plain numbers.

Run in a checkout of the release that wrote a format, this file records that format's samples::

    python answers.py FOLDER
"""

import dataclasses
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator

import torchid

METHODS = (
    "transform",
    "predict",
    "predict_proba",
    "project",
    "pseudotime",
    "distance",
    "nearest_node",
    "impute",
)
PLAIN_METHODS = ("goodness_of_fit", "graph_distances", "metro_layout")
PROPERTIES = ("metric", "dimensions", "finest")


def rows(n_rows=40):
    """Arithmetic instead of a generator, whose stream NumPy may change."""
    return np.sin(np.arange(1, 4 * n_rows + 1).reshape(n_rows, 4) ** 2.0) * [3, 2, 1, 0.5]


def plain(value):
    if isinstance(value, BaseEstimator):
        return plain({name: x for name, x in vars(value).items() if name[0] != "_"})
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        names += [name for name in PROPERTIES if hasattr(value, name)]
        return plain({name: getattr(value, name) for name in names})
    if isinstance(value, dict):
        return {str(key): plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [plain(x) for x in value]
    return value.tolist() if hasattr(value, "tolist") else value


def calls(loaded):
    """The methods' results on a few new rows."""
    new = rows(45)[40:]
    if getattr(loaded, "metric", None) == "precomputed":
        new = np.linalg.norm(new[:, None] - rows(), axis=-1)
    if hasattr(loaded, "feature_names_in_"):
        new = pd.DataFrame(new, columns=loaded.feature_names_in_)
    found = {name: lambda name=name: getattr(loaded, name)(new) for name in METHODS if hasattr(loaded, name)}
    found |= {name: getattr(loaded, name) for name in PLAIN_METHODS if hasattr(loaded, name)}
    if hasattr(loaded, "inverse_transform"):
        found["inverse_transform"] = lambda: loaded.inverse_transform(loaded.transform(new))
    if hasattr(loaded, "coclustering"):
        found["coclustering"] = lambda: loaded.coclustering([0, 1, 2, 3])
    return found


def samples():
    from torchid.elastic import graphs, maps

    X, small = rows(), {"k": 5, "k1": 2, "k2": 5, "shape": (3, 3), "n_nodes": 5, "n_components": 2}
    small |= {"n_chains": 2, "n_sweeps": 8, "random_state": 0}
    data = {
        "BID": np.sin(X @ rows(6).reshape(4, 6).repeat(4, 1) * np.arange(1, 25)) > 0,
        "Lattice": X.round(),
    }

    def make(name, **settings):
        estimator = getattr(torchid, name)()
        return estimator.set_params(**{k: small[k] for k in small.keys() & estimator.get_params()} | settings)

    for name in torchid.__all__:
        if isinstance(kind := getattr(torchid, name), type) and issubclass(kind, BaseEstimator):
            yield name, make(name).fit(data.get(name, X))
    tensor, copies = torch.tensor(X, dtype=torch.float32), np.r_[X, X[:3]]
    yield "TwoNN-batch", make("TwoNN", method="bayes").fit(tensor.view(2, 20, 4))
    yield "Hidalgo-copies", make("Hidalgo", n_components="auto", warm_start=True, period=9.0).fit(copies)
    yield "Hidalgo-published", make("Hidalgo", neighbor_term="published", zeta="sample").fit(tensor)
    distances = np.linalg.norm(X[:, None] - X, axis=-1)
    yield "ParetoMixture-precomputed", make("ParetoMixture", metric="precomputed").fit(distances)
    yield "ElasticMap-frame", make("ElasticMap", topology="torus").fit(pd.DataFrame(X, columns=list("abcd")))
    lattice = maps.custom_lattice([[0, 0], [1, 0], [0, 1], [1, 1]], [[0, 1], [0, 2], [1, 3], [2, 3]])
    yield "ElasticMap-custom", make("ElasticMap", topology=lattice).fit(tensor)
    grammar = [graphs.AddNode(), graphs.BisectEdge(), graphs.ContractEdge(), graphs.AddNode()]
    yield "PrincipalGraph-grammar", make("PrincipalGraph", grammar=grammar).fit(X)
    yield "PrincipalTree-edited", make("PrincipalTree", trimming_radius=3.0).fit(tensor).extend_leaves(tensor)
    yield "Estimate", torchid.estimate(copies)
    yield "Estimate-batch", torchid.estimate(tensor.view(2, 20, 4))
    yield "Scales", torchid.estimate(X).scales
    yield "Neighbors", torchid.knn(X, 3, period=9.0, mask=np.arange(40) > 1)
    yield "Neighbors-queries", torchid.knn(tensor, 2, "cosine", queries=tensor[:3] + 1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh())
    labelled = tensor, torch.arange(40) % 2
    yield "Profile", torchid.probe(model, labelled, layers=["1"], whiten=True, by_class=True, segment=True)
    yield "LayerDimension", torchid.probe(model, [tensor], layers=["0"])["0"]
    yield "Ensemble", make("PrincipalTree").fit(X).bootstrap(X, n_graphs=2, random_state=0)
    yield "Coloring", maps.colorings.by_feature(make("ElasticMap").fit(X), 0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name, value in samples():
        path = Path(sys.argv[1], name)
        torchid.save(value, path.with_suffix(".torchid"))
        loaded = torchid.load(path.with_suffix(".torchid"))
        results = {method: plain(call()) for method, call in calls(loaded).items()}
        answers = {"attributes": plain(loaded), "calls": results}
        path.with_suffix(".json").write_text(json.dumps(answers, default=repr) + "\n")
