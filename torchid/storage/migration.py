"""From format version 1, which held the mixtures' private records, to the states of version 2."""

from typing import Any

_RECORDS = ("Data", "Posterior", "Draws", "Model", "DimensionPrior", "Dirichlet", "StickBreaking")
PRIVATE_IN_VERSION_1 = {"inputs.Output", *(f"mixture.{name}" for name in _RECORDS)}
"""These are read as plain dictionaries, from which the mixture that holds them takes what it needs."""

_REFERENCE = ("points", "space", "kept", "inverse", "n_ratios", "statistics", "neighbors", "radii")


def from_version_1(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """The version 2 state of the class ``name``."""
    if name not in ("mixture.Hidalgo", "mixture.BNPHidalgo", "mixture.ParetoMixture"):
        return state
    upgraded = {key: value for key, value in state.items() if not key.startswith("_")}
    reference = {key: state["_data"][key] for key in _REFERENCE}
    upgraded["reference"] = reference | {
        "probabilities": state["_probabilities"],
        "reach": reference["n_ratios"] + 1,
    }
    upgraded["notes_"] = []
    if "_posteriors" in state:
        model, count, *sizes = state["_layout"]
        upgraded["runs"] = [_run(posterior) for posterior in state["_posteriors"]]
        upgraded["layout"] = [_model(model), count or "auto", *sizes]
    return upgraded


def _run(posterior: dict[str, Any]) -> dict[str, Any]:
    run = {key: posterior[key] for key in ("n_components", "n_sweeps", "labels", "state", "pivot", "seed")}
    return run | posterior["draws"] | {"model": _model(posterior["model"]), "field": None}


def _model(model: dict[str, Any]) -> dict[str, Any]:
    prior, weights = model["dimension"], model["weights"] or {}
    return {key: model[key] for key in ("n_ratios", "zeta", "sample_zeta", "q")} | {
        "dimension_prior": tuple(prior[key] for key in ("shape", "rate", "upper", "point_mass")),
        "weight_prior": "stick_breaking" if "hyperprior" in weights else "dirichlet" if weights else None,
        "concentration": weights.get("concentration"),
        "hyperprior": weights.get("hyperprior"),
    }
