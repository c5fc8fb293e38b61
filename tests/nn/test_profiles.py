"""The estimators, error bars and comparisons of a profile."""

import itertools

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from sklearn.base import clone
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchid
from tests.nn.helpers import Reader, alone, flat, padded, texts
from torchid import metrics


def fit(estimator, points):
    return pytest.approx(float(estimator.fit(points).dimension_), rel=1e-5)


def network(*widths):
    return nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths)))


def test_the_default_is_gride_at_one_rank_with_twonn_beside_it(device):
    profile = torchid.probe(network(8, 32, 2, 16).to(device), flat(600, 4))
    assert profile.dimensions == pytest.approx({"0": 4, "1": 2, "2": 2}, rel=0.1)
    frame = profile.to_frame()
    assert set(frame.estimator) == {"Gride(16, 32)"}
    assert frame[["n_points", "n_features"]].to_numpy().tolist() == [[600, 32], [600, 2], [600, 16]]
    assert ((frame.low < frame.dimension) & (frame.dimension < frame.high)).all()
    for row, points in zip(frame.itertuples(), profile.activations().values(), strict=True):
        expected = [fit(one, points) for one in (torchid.Gride(16, 32), torchid.TwoNN(), torchid.Gride(1, 2))]
        assert [row.dimension, row.TwoNN, row.finest] == expected
    assert profile.peak == ["0"]
    assert "TwoNN" in repr(profile)


def test_the_rank_stays_where_the_curves_are_level():
    clusters = (30 * torch.randn(25, 1, 8) + flat(1000, 3).view(25, 40, 8)).flatten(0, 1)
    result = torchid.probe(nn.Identity(), clusters, n_splits=0)["output"]
    assert result.estimator in ("Gride(2, 4)", "Gride(4, 8)", "Gride(8, 16)")
    assert result.dimension == pytest.approx(3, rel=0.15)


def test_the_default_merges_rounding_but_measures_all_layers_on_the_same_rows():
    X = flat(300, 5)
    rows = torch.cat([X, X[:150] + 0.02 * torch.randn(150, 8)])
    # A last feature, which only the first layer sees, tells the paraphrases apart.
    rows = torch.cat([rows, 10.0 * (torch.arange(450) >= 300)[:, None]], 1)
    rounded = torch.cat([rows, rows[:50], rows[:1].expand(200, -1)]) * (1 + 1e-7 * torch.randn(700, 9))
    model = nn.Sequential(nn.Identity(), nn.ZeroPad1d((0, -1)))
    profile = torchid.probe(model, rounded, layers=["0", "1"], n_splits=0)
    assert profile["0"].n_points == profile["1"].n_points == 450
    assert profile["1"].others["TwoNN"].dimension == pytest.approx(
        float(torchid.TwoNN(merge_repeats=False).fit(rows[:, :8]).dimension_), rel=1e-3
    )
    assert torchid.probe(model, rows, layers=["1"], estimator=torchid.TwoNN())["1"].n_points < 330


def test_the_error_bar_is_as_wide_as_other_samples_differ():
    results = [
        torchid.probe(nn.Identity(), [torch.rand(300, 5)], estimator=torchid.TwoNN())["output"]
        for _ in range(30)
    ]
    logs = np.log([[result.dimension, *result.interval] for result in results])
    covered = (logs[:, 1, None] <= logs[:, 0]) & (logs[:, 0] <= logs[:, 2, None])
    assert covered.mean() > 0.9
    assert np.mean(logs[:, 2] - logs[:, 0]) == pytest.approx(2 * 2**0.5 * logs[:, 0].std(), rel=0.4)


@pytest.mark.parametrize(
    ("estimator", "halved"),
    [(torchid.Gride(4, 8), {"n1": 2, "n2": 4}), (torchid.TwoNN(), {}), (torchid.MLE(k=6), {})],
    ids=repr,
)
def test_halves_from_the_one_search_equal_searches_of_the_halves(estimator, halved, device):
    both = [
        estimator,
        lambda points: clone(estimator).set_params(metric="cosine", **halved).fit(points).dimension_,
    ]
    result = torchid.probe(
        nn.Identity(), flat(200, 4).to(device), estimator=both, metric="cosine", n_splits=2
    )["output"]
    assert result.halves == pytest.approx(result.others["<lambda>"].halves, rel=1e-4)


def test_several_estimators_share_one_search(monkeypatch):
    searches, search = [], torchid.neighbors.Cloud._search
    monkeypatch.setattr(
        torchid.neighbors.Cloud, "_search", lambda *args: searches.append(args) or search(*args)
    )
    X, chosen = flat(300, 3), [torchid.MLE(k=10), torchid.TwoNN(), torchid.MOM(k=20), torchid.PCA()]
    result = torchid.probe(nn.Identity(), X, estimator=chosen, n_splits=2)["output"]
    assert len(searches) == 1
    assert (result.estimator, *result.others) == ("MLE(k=10)", "TwoNN", "MOM(k=20)", "PCA")
    assert not hasattr(chosen[0], "dimension_")
    assert [one.dimension for one in (result, *result.others.values())] == [fit(one, X) for one in chosen]


def test_estimate_keeps_its_own_interval():
    X = flat(300, 3)
    result, expected = (
        torchid.probe(nn.Identity(), X, estimator=torchid.estimate)["output"],
        torchid.estimate(X),
    )
    assert (result.dimension, result.interval) == (
        float(expected.dimension),
        tuple(expected.interval.tolist()),
    )
    with pytest.raises(TypeError, match="estimator must be"):
        torchid.probe(nn.Identity(), X, estimator="TwoNN")


@pytest.mark.parametrize("estimator", [None, torchid.PH(n_subsamples=4)], ids=repr)
def test_one_cloud_per_sequence_in_the_order_of_the_inputs(estimator):
    model, rows = Reader(), texts(20)
    rows += rows[:3]
    result = torchid.probe(
        model, padded(rows, 8, "left"), "output", pooling="sequence", estimator=estimator, max_points=5
    )["output"]
    long = {row: h for row, h in enumerate(alone(model, rows)) if len(h) > 5}
    assert result.inputs.tolist() == list(long)
    expected = [float((estimator or torchid.MLE(k=5)).fit(h).dimension_) for h in long.values()]
    assert result.per_sequence == pytest.approx(expected, rel=1e-3)
    assert result.dimension == pytest.approx(np.mean(result.per_sequence[result.inputs < 20]))
    assert "Left out" in result.notes[0]


def test_the_peak_holds_the_layers_that_the_data_cannot_order():
    model = nn.Sequential(nn.Identity(), nn.Softshrink(1e-3), nn.Linear(4, 3))
    assert sorted(torchid.probe(model, torch.randn(300, 4), ["0", "1", "2"]).peak) == ["0", "1"]


def test_whitening_sees_past_a_dominant_direction(device):
    X = torch.randn(600, 4) * torch.tensor([1000, 1, 1, 1])
    model = nn.Linear(4, 32).to(device)
    result = torchid.probe(model, X, whiten=True, n_splits=0)["output"]
    assert any("One direction dominates: it holds 100%" in note for note in result.notes)
    assert float(result.whitened.dimension) == pytest.approx(4, rel=0.1)
    assert not any("dominates" in note for note in torchid.probe(model, torch.randn(300, 4))["output"].notes)


def test_by_class_and_by_segment(device):
    X, labels = (
        torch.cat([flat(300, 1), flat(300, 5) + 5, flat(1, 2)]),
        ["line"] * 300 + ["ball"] * 300 + ["lone"],
    )
    profile = torchid.probe(
        nn.Linear(8, 16).to(device), {"input": X, "label": labels}, by_class=True, segment=True
    )
    result, row = profile["output"], profile.to_frame().iloc[0]
    assert [row["class line"], row["class ball"], row["segments"]] == pytest.approx([1, 5, 2], rel=0.15)
    assert "Class lone has no estimate" in row["notes"]
    assert (result.segments.labels_.cpu().numpy() == (result.inputs >= 300)).mean() > 0.98


def test_comparisons_match_the_rows_of_shuffled_or_differently_sampled_profiles(device):
    X, labels = flat(200, 5).to(device), torch.arange(200) % 3
    first, second = network(8, 6, 3).to(device), network(8, 4).to(device)
    profile = torchid.probe(first, (X, labels), n_splits=0)
    A, B, C = first[0](X).detach(), first(X).detach(), second(X).detach()
    assert profile.compare().loc["0", "1"] == pytest.approx(metrics.neighbor_overlap(A, B))
    assert profile.label_overlap(k=5)["1"] == profile.label_overlap(labels, 5)["1"]
    assert profile.label_overlap(k=5)["1"] == pytest.approx(metrics.label_overlap(B, labels, 5))
    assert profile.effective_rank()["0"] == pytest.approx(metrics.effective_rank(A))

    shuffled = torchid.probe(second, DataLoader(TensorDataset(X.cpu()), 32, shuffle=True), n_splits=0)
    assert profile.compare(shuffled, "imbalance").loc["1", "0"] == pytest.approx(
        metrics.information_imbalance(B, C)
    )
    # Other content, as from another tokenizer, keeps other rows.
    fewer = torchid.probe(second, 2 * X, max_points=120, n_splits=0)
    rows = fewer["0"].inputs
    assert profile.compare(fewer, "cka").loc["0", "0"] == pytest.approx(metrics.cka(A[rows], C[rows]))
    with pytest.raises(ValueError, match="keep_activations=True"):
        torchid.probe(second, X, keep_activations=False, n_splits=0).compare()


def test_large_samples_are_kept_only_on_request(monkeypatch):
    monkeypatch.setattr("torchid.nn.probing.api._KEPT_BYTES", 1000)
    X = flat(100, 3)
    assert torchid.probe(nn.Identity(), X, n_splits=0)["output"].activations is None
    assert torch.equal(torchid.probe(nn.Identity(), X, keep_activations=True)["output"].activations, X)


def test_a_profile_can_be_saved(tmp_path):
    profile = torchid.probe(
        network(8, 4, 3), (flat(200, 3), torch.arange(200) % 2), whiten=True, by_class=True
    )
    torchid.save(profile, tmp_path / "profile")
    loaded = torchid.load(tmp_path / "profile")
    assert loaded.to_frame().equals(profile.to_frame())
    assert loaded.compare(profile).equals(profile.compare())
    assert loaded.label_overlap().equals(profile.label_overlap())


def test_the_plots_show_each_pooling_and_whole_intervals():
    profile = torchid.probe(Reader(), padded(texts(), 64), pooling=["auto", "last"], whiten=True)
    profile["blocks.0"].interval = (1, 500)
    ax = profile.plot(Figure().add_subplot())
    lines = {line.get_label(): list(line.get_ydata()) for line in ax.lines}
    assert lines[f"auto: {profile['blocks.0'].estimator}"] == list(profile.dimensions.values())
    assert {"auto: TwoNN", "last: TwoNN", "last: whitened"} < set(lines)
    assert ax.get_ylim()[1] > 500
    assert (ax.get_xlabel(), [text.get_text() for text in ax.get_xticklabels()]) == (
        "layer of blocks",
        ["0", "1"],
    )
    image = profile.plot_comparison(measure="imbalance", ax=Figure().add_subplot()).images[0]
    assert np.array_equal(image.get_array(), profile.compare(measure="imbalance"))


def test_views_of_one_input_count_once_in_every_layer(device):
    generator = torch.Generator().manual_seed(0)
    X = torchid.datasets.random_manifold(300, 5, 30, random_state=0)
    views = torch.cat([X + 0.01 * torch.randn(X.shape, generator=generator) for _ in range(3)])
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Softplus()).to(device)
    alone, found = (torchid.probe(model, rows.to(device), n_splits=0) for rows in (X, views))
    assert found["0"].n_points == found["1"].n_points == pytest.approx(300, abs=10)
    for layer in "01":
        assert found[layer].notes[0].startswith("Repeats")
        twonn = found[layer].others["TwoNN"].dimension
        assert twonn == pytest.approx(alone[layer].others["TwoNN"].dimension, rel=0.1)
