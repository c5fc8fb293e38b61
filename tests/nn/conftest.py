import pytest
import torch

import torchid


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def clouds(monkeypatch):
    """The activations of each probe that follows, by layer and then pooling. Estimates are skipped."""
    seen, probe = [], torchid.probe

    def spy(*args, **settings):
        profile = probe(*args, **{"estimator": len, "n_splits": 0} | settings)
        layers = dict.fromkeys(layer for results in profile.results.values() for layer in results)
        seen.extend(own[layer].activations.cpu() for layer in layers for own in profile.results.values())
        return profile

    monkeypatch.setattr(torchid, "probe", spy)
    return seen
