"""The parts of a fitted mixture as the plain dictionaries that docs/saving.md describes."""

from dataclasses import astuple
from typing import Any

from torch import Tensor

from torchid.mixture.data import Data
from torchid.mixture.mcmc.run import Samples
from torchid.mixture.mcmc.sampler import Posterior
from torchid.mixture.model import Model
from torchid.mixture.priors import DimensionPrior, Dirichlet, StickBreaking, WeightPrior

_REFERENCE = ("points", "space", "kept", "inverse", "n_ratios", "reach", "statistics", "neighbors", "radii")
_RUN = ("n_components", "n_sweeps", "labels", "state", "pivot", "seed", "field")
_DRAWS = ("traces", "visits", "labellings")
_MODEL = ("n_ratios", "zeta", "sample_zeta", "q")


def reference_state(data: Data, probabilities: Tensor) -> dict[str, Any]:
    """The fitted points, by which new rows are classified."""
    return {name: getattr(data, name) for name in _REFERENCE} | {"probabilities": probabilities}


def restore_reference(state: dict[str, Any], n_duplicates: int) -> tuple[Data, Tensor]:
    """The inverse of `reference_state`."""
    data = Data(n_duplicates=n_duplicates, **{name: state[name] for name in _REFERENCE})
    return data, state["probabilities"]


def model_state(model: Model) -> dict[str, Any]:
    """The settings of the joint density."""
    kinds: dict[type, str] = {Dirichlet: "dirichlet", StickBreaking: "stick_breaking"}
    return {name: getattr(model, name) for name in _MODEL} | {
        "dimension_prior": astuple(model.dimension),
        "weight_prior": kinds.get(type(model.weights)),
        "concentration": getattr(model.weights, "concentration", None),
        "hyperprior": getattr(model.weights, "hyperprior", None),
    }


def run_state(posterior: Posterior) -> dict[str, Any]:
    """A run's draws, and where its chains stopped."""
    run = {name: getattr(posterior, name) for name in _RUN} | {"model": model_state(posterior.model)}
    return run | {name: getattr(posterior.draws, name) for name in _DRAWS}


def restore_run(state: dict[str, Any]) -> Posterior:
    """The inverse of `run_state`."""
    saved = state["model"]
    weights: WeightPrior = None
    if saved["weight_prior"] == "dirichlet":
        weights = Dirichlet(saved["concentration"])
    elif saved["weight_prior"] == "stick_breaking":
        weights = StickBreaking(saved["concentration"], saved["hyperprior"])
    prior = DimensionPrior(*saved["dimension_prior"])
    model = Model(dimension=prior, weights=weights, **{name: saved[name] for name in _MODEL})
    draws = Samples(**{name: state[name] for name in _DRAWS})
    return Posterior(model=model, draws=draws, **{name: state[name] for name in _RUN})
