"""The accuracy figures of the pages on maps and graphs: ``python -m benchmarks.elastic_accuracy [PART...]``.

The parts are ``maps``, ``graphs`` and ``energies``. All read TORCHID_DATA; the last needs elpigraph-python.
"""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale

from benchmarks.elastic import branching, energy, our_graph, their_graph
from examples.expression_map import most_variable
from examples.genome_tree import triplet_components
from torchid import ElasticMap, PrincipalCurve, PrincipalTree, metrics

DATA = Path(os.environ["TORCHID_DATA"])
plain_tree = partial(PrincipalTree, branching_penalty=0)


def expression(name):
    with np.load(DATA / f"{name}.npz") as file:
        return most_variable(file["X"].astype(float)), file["er" if name == "breast_vdxs" else "labels"]


def rms(model, X):
    return np.sqrt(-model.score(X))


def maps():
    sets = {name: expression(name) for name in ("bladder", "tissues", "breast_vdxs")}
    wine, kinds = datasets.load_wine(return_X_y=True)
    sets |= {"digits": datasets.load_digits(return_X_y=True), "wine": (scale(wine), kinds)}
    for name, (X, labels) in sets.items():
        projection = {"map": ElasticMap().fit(X).project(X)}
        table = metrics.quality_table(X, projection, None if name == "tissues" else labels, components=[2])
        if name != "tissues":
            pca, held = PCA(2).fit(X[::2]), X[1::2]
            flat = metrics.rms_distance(held, pca.inverse_transform(pca.transform(held)))
            table.loc["RMS, held-out half"] = rms(ElasticMap().fit(X[::2]), held), flat
        print(f"\n{name}\n{table.round(3)}")

    X = sets["tissues"][0]
    hidden = (np.random.default_rng(0).random(X.shape) < 0.1) & ~np.isnan(X)
    seen = np.where(hidden, np.nan, X)
    means = filled = np.where(np.isnan(seen), np.nanmean(seen, 0), seen)
    for _ in range(10):
        pca = PCA(2, random_state=0).fit(filled)
        filled = np.where(np.isnan(seen), pca.inverse_transform(pca.transform(filled)), seen)
    guesses = {"map": ElasticMap().fit(seen).impute(seen), "iterated PC2": filled, "column means": means}
    print(
        "\nRMS error on hidden entries:",
        {k: f"{np.sqrt(((g - X)[hidden] ** 2).mean()):.3f}" for k, g in guesses.items()},
    )
    noisy_curves(lambda radius: ElasticMap(30, topology="line", trimming_radius=radius))


def noisy_curves(make):
    ratios = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        s = rng.random(700)
        curve = np.c_[2 * s - 1, 0.5 * np.sin(2 * np.pi * s)]
        clean = curve + 0.03 * rng.normal(size=curve.shape)
        noisy, best = np.r_[clean, rng.uniform(-1, 1, (300, 2))], rms(make(None).fit(clean), curve)
        ratios.append([rms(make(radius).fit(noisy), curve) / best for radius in ("auto", None)])
    print("A curve with 30% noise, distance from the true curve over the clean fit's, 20 samples")
    print(pd.DataFrame(ratios, columns=["trimmed", "untrimmed"]).agg(["median", "max"]).round(2))


def graphs():
    clean, noisy = (np.loadtxt(DATA / f"tree23{suffix}.data") for suffix in ("", "_noise_50percents"))
    for radius in ("auto", None):
        ratio = rms(plain_tree(trimming_radius=radius).fit(noisy), clean) / rms(
            plain_tree().fit(clean), clean
        )
        print(f"tree23 with 50% noise, radius {radius}: {ratio:.2f} of the clean fit's distance")
    noisy_curves(lambda radius: PrincipalCurve(trimming_radius=radius, branching_penalty=0))

    X, labels = expression("tissues")
    along, same = plain_tree().fit(X).graph_distances(X), labels[:, None] == labels
    within, between = along[same & ~np.eye(len(X), dtype=bool)].mean(), along[~same].mean()
    print(f"tissues: mean distance along the tree {within:.1f} within a tissue, {between:.1f} between")

    X = triplet_components((DATA / "ccrescentus.fa").read_bytes())
    _, phases, pure = pd.read_csv(DATA / "ccrescentus_phases.csv").to_numpy().T
    for penalty in (0.0, 0.01, "auto"):
        tree = PrincipalTree(branching_penalty=penalty).fit(X)
        counts = pd.crosstab(tree.nearest_node(X)[pure == 1], phases[pure == 1])
        agreement = adjusted_rand_score(phases[pure == 1], tree.predict(X)[pure == 1])
        print(f"genome, penalty {penalty}: node purity {counts.max(axis=1).sum() / pure.sum():.3f},", end=" ")
        print(f"{len(tree.leaves_)} leaves, adjusted Rand index of the branches {agreement:.2f}")


def energies():
    rng = np.random.default_rng(1)
    sets = {
        "tree23": np.loadtxt(DATA / "tree23.data"),
        "tree23 with noise": np.loadtxt(DATA / "tree23_noise_50percents.data"),
        "loop_branch": np.loadtxt(DATA / "loop_branch.data"),
        "Gottgens": pd.read_csv(DATA / "Data_Gottgens.txt", sep="\t", index_col=0).to_numpy(),
        "guo2010": pd.read_csv(DATA / "guo2010.txt", sep="\t", index_col=0).to_numpy(float),
        "genome": triplet_components((DATA / "ccrescentus.fa").read_bytes()),
        "breast_vdxs": expression("breast_vdxs")[0],
        "iris": datasets.load_iris().data,
        "wine": scale(datasets.load_wine().data),
        "breast cancer": scale(datasets.load_breast_cancer().data),
        "digits": datasets.load_digits().data[:900],
        "Gaussian": rng.normal(size=(1000, 3)),
        "square": rng.random((1000, 2)),
        "heavy tails": rng.standard_t(3, (1000, 4)),
        "Swiss roll": datasets.make_swiss_roll(1500, noise=0.3, random_state=1)[0],
        "moons": datasets.make_moons(800, noise=0.07, random_state=1)[0],
        "blobs": datasets.make_blobs(1000, 10, centers=8, random_state=1)[0],
        **{f"arms in {size}-D": branching(1000, size, seed=100 + size) for size in (2, 3, 10)},
    }
    ratios = pd.DataFrame(
        {
            kind: {
                name: energy(X, *our_graph(kind, 30, X)) / energy(X, *their_graph(kind, 30, X))
                for name, X in sets.items()
            }
            for kind in ("Tree", "Curve", "Circle")
        }
    )
    print(
        "Energy over elpigraph-python's, 30 nodes",
        ratios.round(3),
        ratios.agg(["mean", "max"]).round(3),
        sep="\n",
    )


if __name__ == "__main__":
    for part in (maps, graphs, energies):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
