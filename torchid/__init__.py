"""The geometry of data in PyTorch: intrinsic dimension, its segments, and elastic maps and graphs."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `import torchid` and `torchid --help` don't wait for torch.
_EXPORTS = {
    "memory": ["memory_budget"],
    "neighbors": ["Neighbors", "knn"],
    "dimension": [
        *("estimate", "pointwise", "TwoNN", "MLE", "Gride", "Decimation", "MOM", "MADA", "TLE", "MiND_ML"),
        *("Binomial", "CorrInt", "ESS", "DANCo", "PCA", "ParticipationRatio", "LocalPCA", "FisherS"),
        *("KNNGraph", "PH", "Lattice", "BID"),
    ],
    "mixture": ["BNPHidalgo", "Hidalgo", "ParetoMixture"],
    "elastic.maps": ["ElasticMap", "PrincipalPoints"],
    "elastic.graphs": ["PrincipalCircle", "PrincipalCurve", "PrincipalGraph", "PrincipalTree"],
    "nn": ["probe"],
    "storage": ["load", "save"],
}
_SUBMODULES = ["anndata", "datasets", "dimension", "elastic", "metrics", "mixture", "neighbors", "nn", "plot"]
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name in _HOME:
        return getattr(import_module(f"{__name__}.{_HOME[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOME, *_SUBMODULES])
