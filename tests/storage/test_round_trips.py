"""`save` and `load`."""

import dataclasses
import io
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings, strategies as st
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import StandardScaler

import torchid
from tests.estimators import NAMES, data_for, outputs, small
from torchid.elastic.graphs import BisectEdge

KEPT = ["TwoNN", "Gride", "Hidalgo", "BNPHidalgo", "ParetoMixture", "ElasticMap", "PrincipalTree"]
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def assert_same(loaded, original, device=None):
    assert type(loaded) is type(original)
    if isinstance(original, BaseEstimator) or dataclasses.is_dataclass(original):
        assert_same(vars(loaded), vars(original), device)
    elif isinstance(original, dict):
        assert loaded.keys() == original.keys()
        for key in original:
            assert_same(loaded[key], original[key], device)
    elif isinstance(original, list | tuple):
        for pair in zip(loaded, original, strict=True):
            assert_same(*pair, device)
    elif isinstance(original, torch.Tensor):
        assert loaded.device == (device or original.device)
        torch.testing.assert_close(loaded.cpu(), original.cpu(), rtol=0, atol=0, equal_nan=True)
    else:
        np.testing.assert_array_equal(loaded, original, strict=True)


def round_trip(fitted, folder, device="cpu"):
    torchid.save(fitted, folder / "model.torchid")
    return torchid.load(folder / "model.torchid", device)


@pytest.mark.parametrize("name", NAMES)
def test_every_estimator_comes_back_on_the_same_device_and_on_the_cpu(name, tmp_path, device):
    X = torch.tensor(data_for(name), device=device)
    fitted = small(name).fit(X)
    loaded = round_trip(fitted, tmp_path, device)
    assert loaded.get_params() == fitted.get_params()
    assert_same(outputs(loaded, X[:9] + 1), outputs(fitted, X[:9] + 1))
    on_cpu = outputs(round_trip(fitted, tmp_path), X[:9].cpu())
    for key, value in outputs(fitted, X[:9]).items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(on_cpu[key], value.cpu(), equal_nan=True)


@pytest.mark.parametrize("name", KEPT)
def test_a_fit_to_a_frame_on_any_device_runs_on_the_cpu(name, tmp_path, device):
    frame = pd.DataFrame(data_for(name)).add_prefix("x")
    fitted = small(name, device=device).fit(frame)
    loaded = round_trip(fitted, tmp_path)
    assert loaded.device == "cpu"
    results = outputs(loaded, frame)
    assert_same(results["feature_names_in_"], fitted.feature_names_in_)
    for key in results.keys() & {"dimension_", "predict", "transform"}:
        np.testing.assert_allclose(results[key], outputs(fitted, frame)[key], atol=1e-9)


def test_a_loaded_chain_runs_on(tmp_path):
    X = data_for("Hidalgo")
    fitted = small("Hidalgo", warm_start=True).fit(X)
    loaded = round_trip(fitted, tmp_path)
    assert_same(outputs(loaded.fit(X), X), outputs(fitted.fit(X), X))


def test_results_and_unusual_values(tmp_path):
    X = data_for("TwoNN")
    odd = torchid.TwoNN().fit(X)
    odd.log_ratios_ = {
        (1, 2): [np.inf, np.nan, None, 2**70],
        3: torch.ones(2).bfloat16(),
        "s": np.float32(1.5),
    }
    graph = torchid.PrincipalGraph(4, grammar=[BisectEdge()]).fit(X)
    for value in (
        torchid.estimate(X),
        torchid.knn(X, 3, period=9.0),
        graph,
        odd,
        {"fit": graph, "names": ["a"]},
    ):
        assert_same(round_trip(value, tmp_path), value)
    assert (
        round_trip(torchid.TwoNN(random_state=np.random.default_rng(0)).fit(X), tmp_path).random_state is None
    )


def test_sparse_rows_and_graphs(tmp_path):
    X = scipy.sparse.csr_array(data_for("TwoNN").clip(-0.5) + 0.5)
    assert (round_trip(torchid.knn(X, 3), tmp_path).points != X).nnz == 0
    for fitted, method in (
        (torchid.MLE().fit(X), "score_samples"),
        (small("ParetoMixture").fit(X), "predict_proba"),
    ):
        assert_same(getattr(round_trip(fitted, tmp_path), method)(X[:5]), getattr(fitted, method)(X[:5]))
    graph = round_trip(torchid.knn(kneighbors_graph(X, 9, mode="distance"), 2, "precomputed"), tmp_path)
    assert torchid.MLE(5).fit(graph).dimension_ == pytest.approx(torchid.MLE(5).fit(X).dimension_)


def test_what_cannot_be_saved_is_refused_and_leaves_the_old_file(tmp_path):
    X, path = data_for("TwoNN"), tmp_path / "model.torchid"
    path.write_text("old")
    with pytest.raises(NotFittedError):
        torchid.save(torchid.TwoNN(), path)
    with pytest.raises(TypeError, match="StandardScaler"):
        torchid.save(StandardScaler().fit(X), path)
    with pytest.raises(TypeError, match=r"PrincipalGraph\.grammar is a builtins\.function"):
        torchid.save(torchid.PrincipalGraph(3, grammar=[lambda graph: BisectEdge()(graph)]).fit(X), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.torchid"
    fitted = small("ElasticMap").fit(data_for("ElasticMap"))
    torchid.save(fitted, path)
    return fitted, path


def edited(path, change, **members):
    """A copy of a saved file whose manifest went through ``change``."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_name("edited"), "w") as new:
        manifest = json.loads(old.read("torchid.json"))
        change(manifest)
        members["torchid.json"] = json.dumps(manifest)
        for name in old.namelist():
            new.writestr(name, members.get(name) or old.read(name))
    return path.with_name("edited")


def test_a_newer_version(saved):
    with pytest.raises(ValueError, match="format version 3, from a newer torchid"):
        torchid.load(edited(saved[1], lambda manifest: manifest.update(version=3, content="other")))


@pytest.mark.parametrize("name", ["pathlib.Path", "elastic.Tensor", "elastic.BaseEstimator", "cli.Table", ""])
def test_only_torchids_classes_are_built(saved, name):
    with pytest.raises(ValueError, match="has no class"):
        torchid.load(edited(saved[1], lambda manifest: manifest["content"].update(name=name)))


def test_a_pickled_array_is_refused(saved):
    np.save(pickled := io.BytesIO(), np.array([{}]), allow_pickle=True)
    with pytest.raises(ValueError, match=r"damaged.*pickle"):
        torchid.load(edited(saved[1], lambda manifest: None, **{"0.npy": pickled.getvalue()}))


@settings(max_examples=300)
@given(place=st.integers(0, 10**6), flip=st.integers(1, 255), cut=st.booleans())
def test_damage_is_an_error_or_harmless(saved, place, flip, cut):
    fitted, path = saved
    content = bytearray(path.read_bytes())
    place %= len(content)
    content[place] ^= flip
    path.with_name("damaged").write_bytes(content[:place] if cut else content)
    try:
        loaded = torchid.load(path.with_name("damaged"))
    except ValueError as error:
        assert "is damaged, or is not a torchid file" in str(error)  # noqa: PT017
    else:
        assert_same(loaded, fitted)


KEYS = st.sampled_from(
    ["scalar", "float", "tuple", "dict", "objects", "array", "tensor", "dtype", "object", "name"]
)
ENTRIES = st.recursive(
    st.none()
    | st.integers(-2, 2)
    | st.sampled_from(["0.npy", "torchid.json", "float32", "load", "elastic.Lattice"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=150)
@given(entry=ENTRIES)
def test_any_entry_gives_an_error_or_plain_data(saved, entry):
    try:
        loaded = torchid.load(edited(saved[1], lambda manifest: manifest["content"]["state"].update(x=entry)))
    except ValueError as error:
        assert "is damaged" in str(error)  # noqa: PT017
    else:
        assert isinstance(
            loaded.x, int | float | str | list | tuple | dict | np.ndarray | torch.Tensor | torch.dtype | None
        )
