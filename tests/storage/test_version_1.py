"""Files that torchid 0.1.0 wrote give the answers that they gave then, also after being saved again."""

import json
from pathlib import Path

import numpy as np
import pytest

import torchid
from tests.storage.answers import calls, plain, rows

FOLDER = Path(__file__).with_name("version_1")
SAMPLES = sorted(path.stem for path in FOLDER.glob("*.torchid"))


def assert_holds(found, expected, where):
    """Later releases may add names, but keep every one that was there."""
    if isinstance(expected, dict):
        for key in expected:
            assert_holds(found[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_holds(*pair, where)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-5, abs=1e-7, nan_ok=True), where
    else:
        assert found == expected, where


def test_there_is_a_sample_of_every_estimator_of_that_release():
    assert len([name for name in SAMPLES if name in torchid.__all__ and name != "Neighbors"]) == 29


@pytest.mark.parametrize("name", SAMPLES)
def test_the_answers_are_unchanged(name, device, tmp_path):
    expected = json.loads((FOLDER / f"{name}.json").read_text())
    old = torchid.load(FOLDER / f"{name}.torchid", device)
    torchid.save(old, tmp_path / "new")
    for loaded in (old, torchid.load(tmp_path / "new", device)):
        assert_holds(plain(loaded), expected["attributes"], name)
        for method, answer in expected["calls"].items():
            assert_holds(plain(calls(loaded)[method]()), answer, f"{name}.{method}()")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["Hidalgo", "BNPHidalgo"])
def test_old_chains_run_on(name):
    loaded = torchid.load(FOLDER / f"{name}.torchid").set_params(warm_start=True)
    before = loaded.n_iter_
    assert np.isfinite(loaded.fit(rows()).dimensions_).all()
    assert loaded.n_iter_ == before + loaded.n_sweeps
