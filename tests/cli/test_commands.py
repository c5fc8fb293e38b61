"""The commands from end to end, as a user calls them."""

import json
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.stats import spearmanr

import torchid
from tests.cli.counts import lineage_counts
from torchid.cli import main

RNG = np.random.default_rng(0)
# A line that leaves a five-dimensional cloud.
X = np.zeros((300, 6))
X[:150, 0], X[150:, 1:] = RNG.uniform(4, 20, 150), RNG.normal(size=(150, 5))
HOSTILE = ['<script>alert("$a$")</script>', r"=SUM(A1) $\nope$ _x"]
PLANE = RNG.uniform(size=(400, 2)) @ RNG.normal(size=(2, 5))


@pytest.fixture
def run(capsys, device):
    def run(*args):
        status = main([*map(str, args), "--device", str(device)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def summary_of(run, tmp_path):
    def summary_of(command, values, *options):
        np.save(tmp_path / "values.npy", values)
        status, out, err = run(command, tmp_path / "values.npy", "--json", *options)
        assert (status, err) == (0, "")
        return json.loads(out, parse_constant=pytest.fail)

    return summary_of


@pytest.fixture(scope="module")
def results(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("results")
    frame = pd.DataFrame(X, columns=["<b>$1$", *"bcdef"]).rename("@{}".format)
    frame.assign(**{"<i>kind": np.repeat(HOSTILE, 150)}).to_csv(folder / "a&b.csv")
    options = [
        "--out",
        str(folder),
        "--root",
        HOSTILE[1],
        "--device",
        str(device),
        "--save",
        str(folder / "fit"),
    ]
    assert main(["analyze", str(folder / "a&b.csv"), *options]) == 0
    return folder


def test_analyze_gives_the_librarys_results(results, device):
    summary = json.loads((results / "summary.json").read_text())
    points = pd.read_csv(results / "points.csv")
    assert (summary["n_points"], summary["n_features"], summary["skipped"]) == (300, 6, {})
    assert summary["dimension"] == pytest.approx(torchid.estimate(X, device=device).dimension, rel=1e-6)
    assert summary["segments"]["dimensions"] == pytest.approx([1, 5], rel=0.2)
    assert points["segment"].tolist() == [0] * 150 + [1] * 150
    np.testing.assert_allclose(
        points[["map_x", "map_y"]], torchid.ElasticMap(device=device).fit_transform(X), atol=1e-3
    )
    assert np.corrcoef(points["pseudotime"][:150], X[:150, 0])[0, 1] > 0.999
    assert summary["quality"]["map"]["RMS distance"] < summary["quality"]["PC2"]["RMS distance"]


def test_points_hold_no_formula(results):
    points = pd.read_csv(results / "points.csv")
    assert points["label"].unique().tolist() == [HOSTILE[0], "'" + HOSTILE[1]]
    assert points["name"][7] == "'@7"


def test_results_are_replaced_only_when_asked(run, tmp_path):
    np.save(path := tmp_path / "plane.npy", PLANE)
    out = tmp_path / "new" / "out"
    assert run("estimate", path, "--out", out)[0] == 0
    before = {file.name: file.read_bytes() for file in out.iterdir()}
    status, _, err = run("tree", path, "--out", out)
    assert (status, err.count("\n"), "--overwrite" in err) == (1, 1, True)
    assert {file.name: file.read_bytes() for file in out.iterdir()} == before
    assert run("map", path, "--out", out, "--overwrite", "--grid", 3)[0] == 0
    assert {file.name for file in out.iterdir()} == {"report.html", "points.csv", "summary.json", "map.png"}


@pytest.mark.parametrize("given", ["out/points.csv", "out/../out/points.csv", "link.csv"])
def test_the_input_is_never_replaced(run, tmp_path, given):
    (tmp_path / "out").mkdir()
    np.savetxt(path := tmp_path / "out" / "points.csv", PLANE, delimiter=",")
    (tmp_path / "link.csv").symlink_to(path)
    before = path.read_bytes()
    status, _, err = run("estimate", tmp_path / given, "--out", tmp_path / "out", "--overwrite")
    assert (status, "would replace the input" in err, path.read_bytes()) == (1, True, before)


def test_an_interrupted_write_leaves_the_old_results(run, results, monkeypatch):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    before = {file.name: file.read_bytes() for file in results.iterdir()}
    monkeypatch.setattr(pd.DataFrame, "to_csv", interrupt)
    assert run("estimate", results / "a&b.csv", "--out", results, "--overwrite")[0] == 130
    assert {file.name: file.read_bytes() for file in results.iterdir()} == before


def test_many_files_make_one_table_and_a_bad_one_stops_nothing(run, tmp_path):
    (tmp_path / "other").mkdir()
    files = [tmp_path / "a.npy", tmp_path / "missing.csv", tmp_path / "other" / "a.npy"]
    np.save(files[0], PLANE)
    np.save(files[2], PLANE[:150, :1])
    status, out, err = run("estimate", *files, "--out", tmp_path / "out")
    assert (status, err) == (1, f"torchid: {files[1]}: There is no such file.\n")
    assert [line.split()[0] for line in out.splitlines()[:4]] == ["file", *map(str, files)]
    table = pd.read_csv(tmp_path / "out" / "summary.csv")
    assert table["dimension"].round().fillna(0).tolist() == [2, 0, 1]
    assert [len(pd.read_csv(file)) for file in sorted(tmp_path.glob("out/*/points.csv"))] == [400, 150]
    assert ["error" in item for item in json.loads(run("estimate", *files, "--json")[1])] == [
        False,
        True,
        False,
    ]


def test_rows_with_gaps_are_mapped_but_not_segmented(summary_of, tmp_path):
    values = X.copy()
    values[:300:10, 3], values[5] = np.nan, np.nan
    summary = summary_of("analyze", values, "--out", tmp_path, "--grid", "4x4", "--nodes", 6)
    assert (summary["n_points"], summary["n_rows_with_gaps"], summary["skipped"]) == (299, 30, {})
    assert "Dimension: This uses the 269 complete rows of 299." in summary["notes"]
    points = pd.read_csv(tmp_path / "points.csv", index_col="row")
    assert points.index[points["segment"].isna()].tolist() == list(range(0, 300, 10))
    assert points[["map_x", "branch", "pseudotime"]].notna().all(axis=None)


def test_most_rows_with_gaps_leave_the_complete_columns(summary_of):
    values = PLANE.copy()
    values[::2, 0], values[1::2, 1] = np.nan, np.nan
    summary = summary_of("estimate", values)
    assert summary["dimension"] == pytest.approx(2, rel=0.1)
    assert "3 complete columns of 5" in summary["notes"][0]


def test_a_part_that_cannot_run_says_why_and_the_others_run(summary_of, run, tmp_path):
    values = PLANE.copy()
    values[np.arange(400), np.arange(400) % 5] = np.nan
    summary = summary_of("analyze", values, "--grid", "4", "--nodes", 4)
    assert list(summary["skipped"]) == ["dimension", "segments"]
    assert "Every row and most columns have a gap" in summary["findings"]["dimension"]
    assert summary["quality"]["map"]["variance explained"] > 0.95
    status, out, err = run("estimate", tmp_path / "values.npy")
    assert (status, out, err.count("\n")) == (1, "", 1)


def test_corrupt_cells_are_named_and_do_not_take_over_the_map(summary_of, tmp_path):
    values = PLANE.copy()
    values[7, 1], values[90, 4] = 512, 9999
    summary = summary_of("map", values, "--out", tmp_path)
    assert summary["far_rows"] == [7, 90]
    assert "7, 90. The farthest has 9999 in column '5'" in summary["notes"][0]
    clean = torchid.ElasticMap().fit(np.delete(PLANE, [7, 90], 0))
    assert summary["map"]["energy"] == pytest.approx(clean.energy_, rel=0.01)
    assert pd.read_csv(tmp_path / "points.csv")["map_x"].notna().sum() == 400


def test_standardize_removes_the_units_and_is_suggested(summary_of):
    cloud = np.c_[X[150:, 1:], np.full(150, 0.1)]
    stretched = cloud * [1e5, 1, 1, 1e-3, 1, 1]
    assert "--standardize" in summary_of("estimate", stretched)["notes"][0]
    expected = (
        torchid.ElasticMap((3, 3)).fit((X[150:, 1:] - X[150:, 1:].mean(0)) / X[150:, 1:].std(0)).energy_
    )
    assert summary_of("map", stretched, "--standardize", "--grid", 3)["map"]["energy"] == pytest.approx(
        expected
    )


def test_a_lone_complete_column_does_not_decide_the_dimension(summary_of):
    values = RNG.normal(size=(500, 4)) @ RNG.normal(size=(4, 30))
    values[:, 1:][RNG.uniform(size=(500, 29)) < 0.03] = np.nan
    summary = summary_of("estimate", values)
    assert round(summary["dimension"]) == 4
    assert f"the {np.isfinite(values).all(1).sum()} complete rows" in summary["notes"][0]


@pytest.mark.parametrize("bug", [lambda: {}["key"], lambda: np.ones(2) + np.ones(3)])
def test_a_fault_in_one_part_is_a_failure_with_a_traceback(run, tmp_path, monkeypatch, bug):
    np.save(tmp_path / "a.npy", PLANE)
    monkeypatch.setattr("torchid.cli.fitting.quality_table", lambda *args, **options: bug())
    status, out, err = run("map", tmp_path / "a.npy", "--grid", 3, "--json")
    assert (status, err.count("\n"), "--traceback" in err) == (1, 1, True)
    assert (list(json.loads(out)["failed"]), json.loads(out)["map"]["shape"]) == (["quality"], [3, 3])
    assert "Traceback (most recent" in run("map", tmp_path / "a.npy", "--grid", 3, "--traceback")[2]


def test_a_blob_has_no_trajectory(summary_of, tmp_path):
    summary = summary_of("tree", RNG.normal(size=(500, 10)), "--out", tmp_path)
    assert "no trajectory" in summary["findings"]["tree"]
    assert pd.read_csv(tmp_path / "points.csv")[["branch", "pseudotime"]].isna().all(axis=None)


def test_too_few_rows_give_a_lower_bound(summary_of):
    assert "is at least" in summary_of("estimate", RNG.normal(size=(30, 2000)))["findings"]["dimension"]


def test_the_metric_and_the_period_reach_every_fit(summary_of, tmp_path):
    angles = RNG.uniform(0, 2 * np.pi, (400, 1))
    rays = np.c_[np.cos(angles), np.sin(angles)] * RNG.uniform(1, 5, (400, 1))
    assert round(summary_of("estimate", rays, "--metric", "cosine")["dimension"]) == 1
    assert summary_of("tree", rays, "--metric", "cosine")["tree"]["shape"] == "cycle"
    assert summary_of("tree", angles, "--period", "2pi")["tree"]["shape"] == "cycle"
    # Whole turns apart, the points are one line only if the period is known.
    turned = np.c_[angles * 50, angles * 20 + 360 * RNG.integers(1000, size=(400, 1))]
    assert round(summary_of("estimate", turned, "--period", "none,360")["dimension"]) == 1
    distances = np.linalg.norm(PLANE[:150, None] - PLANE[:150], axis=2)
    summary = summary_of("analyze", distances, "--metric", "precomputed", "--segments", 1, "--out", tmp_path)
    assert (round(summary["dimension"]), list(summary["skipped"])) == (2, ["map", "tree"])


def test_groups_are_no_feature_and_reach_the_estimate(summary_of, device):
    subjects = RNG.permutation(900) // 3
    values = RNG.normal(size=(300, 4))[subjects] + RNG.normal(0, 0.01, (900, 4))
    summary = summary_of("estimate", np.c_[values, subjects], "--groups", 5, "--no-merge-repeats")
    assert (summary["n_features"], round(summary["dimension"])) == (4, 4)
    assert summary_of("estimate", values, "--no-merge-repeats")["n_duplicates"] == 0


@pytest.mark.slow
def test_counts_are_prepared_and_told_in_genes(run, tmp_path):
    anndata = pytest.importorskip("anndata")
    counts, time = lineage_counts(600, 500)
    cells = pd.DataFrame({"stage": np.where(time < 0.1, "stem", "later")}).rename("c{}".format)
    genes = pd.DataFrame(index=[f"g{i}" for i in range(500)])
    anndata.AnnData(scipy.sparse.csr_matrix(counts), cells, genes).write_h5ad(path := tmp_path / "a.h5ad")
    options = ["--root", "stem", "--out", tmp_path, "--json", "--save", tmp_path / "fit"]
    summary = json.loads(run("tree", path, *options)[1])
    assert (summary["tree"]["shape"], summary["n_features"]) == ("line", 500)
    assert "Raw counts were normalised" in summary["notes"][0]
    assert spearmanr(pd.read_csv(tmp_path / "points.csv")["pseudotime"], time)[0] > 0.97
    (found,) = summary["drivers"]["lineage"].values()
    assert len(found) == 10
    for gene, change in found.items():
        assert int(gene[1:]) < 50
        assert change * spearmanr(counts[:, [int(gene[1:])]].toarray().ravel(), time)[0] > 0
    assert not json.loads(run("estimate", path, "--no-counts", "--json")[1])["settings"]["counts"]

    # Other cells, with their genes in another order and one of them dropped.
    other = anndata.read_h5ad(path)[:80, -2::-1].copy()
    other.write_h5ad(path)
    assert "lacks 1 gene of the fit" in run("apply", tmp_path / "fit", path, "--out", tmp_path / "b")[1]
    first, second = (
        pd.read_csv(folder / "points.csv")["pseudotime"] for folder in (tmp_path, tmp_path / "b")
    )
    np.testing.assert_allclose(second, first[:80], atol=0.02 * first.max())

    # An embedding is fitted as it is, and told in the genes all the same.
    other.obsm["X_pca"] = np.c_[time[:80], RNG.normal(0, 0.01, 80)]
    for values in (other.X, other.X.log1p()):
        other.X = values
        other.write_h5ad(path)
        summary = json.loads(run("map", path, "--grid", 3, "--json")[1])
        genes = [int(gene[1:]) for gene in summary["drivers"]["map"]["map_x"]]
        assert (summary["n_features"], len(genes) > 5, max(genes) < 50) == (2, True, True)


def test_drivers_are_the_correlations_that_they_claim(results):
    drivers = json.loads((results / "summary.json").read_text())["drivers"]
    points = pd.read_csv(results / "points.csv")
    truth = np.corrcoef(X[:, 0], points["segment"] == 0)[0, 1]
    assert drivers["segment"]["0"] == {"<b>$1$": pytest.approx(truth, abs=1e-3)}
    for axis, found in drivers["map"].items():
        for name, score in found.items():
            column = X[:, "<bcdef".index(name[0])]
            assert score == pytest.approx(np.corrcoef(column, points[axis])[0, 1], abs=1e-3)


def test_a_saved_fit_places_the_rows_of_another_file(run, results, tmp_path):
    frame = pd.read_csv(results / "a&b.csv")[::7]
    frame.iloc[:, ::-1].assign(spare=RNG.normal(size=len(frame))).to_csv(
        other := tmp_path / "b.csv", index=False
    )
    status, out, err = run("apply", results / "fit", other, "--out", tmp_path)
    assert (status, err, "spare (not in the fit)" in " ".join(out.split())) == (0, "", True)
    placed, fitted = pd.read_csv(tmp_path / "points.csv"), pd.read_csv(results / "points.csv")[::7]
    columns = ["segment", "map_x", "map_y", "branch", "pseudotime"]
    np.testing.assert_allclose(placed[columns], fitted[columns], atol=1e-4)
    frame.drop(columns="c").to_csv(other, index=False)
    assert "It lacks c." in run("apply", results / "fit", other)[2]


def test_a_saved_fit_keeps_its_scaling_and_replaces_nothing(run, tmp_path):
    np.save(whole := tmp_path / "a.npy", PLANE * [1, 10, 100, 1, 1])
    np.save(part := tmp_path / "b.npy", np.load(whole)[:30])
    fit = tmp_path / "fit"
    assert run("map", whole, "--standardize", "--grid", 3, "--save", fit, "--out", tmp_path / "a")[0] == 0
    assert run("apply", fit, part, "--out", tmp_path / "b")[0] == 0
    first, second = (pd.read_csv(tmp_path / name / "points.csv") for name in "ab")
    np.testing.assert_allclose(second, first[:30], atol=1e-5)
    assert "--overwrite" in run("map", whole, "--save", fit)[2]
    assert "would replace the input" in run("map", whole, "--save", whole, "--overwrite")[2]
    sheet = ["--metadata", tmp_path / "a" / "points.csv", "--out", tmp_path / "a", "--overwrite"]
    assert "would replace the input" in run("map", whole, *sheet)[2]


@pytest.mark.slow
def test_a_seed_repeats(summary_of):
    first, again, other = (
        summary_of("segment", X[100:200], "--segments", 2, "--seed", seed) for seed in (1, 1, 2)
    )
    assert first["segments"] == again["segments"] != other["segments"]


def test_the_terminal_says_which_columns_were_used(run, tmp_path):
    pd.DataFrame(PLANE, columns=["\x1b[2Ja", *"bcde"]).to_csv(tmp_path / "a.csv")
    status, out, _ = run("estimate", tmp_path / "a.csv", "--exclude", "e")
    assert status == 0
    assert r"\x1b[2Ja, b, c, d" in out
    assert "index (a row counter or identifier); e (not chosen)" in out


@pytest.mark.parametrize(
    ("values", "options", "cause"),
    [
        (np.ones((50, 3)), [], "distinct"),
        (np.where(np.arange(1800).reshape(X.shape) == 1202, np.inf, X), [], "inf at row 200, column 2"),
        (X, ["--root", "stem"], "not a class"),
        (X, ["--label", "kind"], "no column 'kind'"),
        (X, ["--groups", "subject"], "no column 'subject'"),
        (X, ["--period", "1,2"], "2 values for 6 features"),
        (X, ["--counts"], "can't be negative"),
    ],
)
def test_bad_data_is_one_line(run, tmp_path, values, options, cause):
    np.save(tmp_path / "a.npy", values)
    status, out, err = run("analyze", tmp_path / "a.npy", *options)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    "args",
    [
        [],
        ["map"],
        ["map", "a", "--grid", "1x5"],
        ["tree", "a", "--device", "gpu"],
        ["map", "a", "--period", "2pie"],
        ["map", "a", "b", "--save", "c"],
    ],
)
def test_bad_arguments_are_one_line(capsys, args):
    with pytest.raises(SystemExit, match="2"):
        main(args)
    assert capsys.readouterr().err.count("\n") == 1


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "torchid", "analyze", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--standardize" in done.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "pandas"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c(tmp_path):
    np.save(tmp_path / "a.npy", X)
    command = [sys.executable, "-m", "torchid", "analyze", "missing", *[tmp_path / "a.npy"] * 20]
    # A background job inherits an ignored SIGINT.
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=default) as process:
        assert "no such file" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == "torchid: interrupted\n"
    assert process.returncode == 130
