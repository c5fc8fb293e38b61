"""The seven clusters of a bacterial genome, from a FASTA file, as a metro map.

A window inside a gene is read in one of three frames on one of two strands, and each of the six has its own
triplet frequencies. They form six arms, with the non-coding windows at the hub.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

import torchid


def triplet_counts(path, window=300):
    """``(windows, 64)`` counts of non-overlapping triplets. Windows with unknown bases are left out."""
    code = np.full(256, -1)
    code[list(b"ACGTacgt")] = np.arange(8) % 4
    windows = [np.zeros((0, window), dtype=int)]
    for record in (b"\n" + Path(path).read_bytes()).split(b"\n>")[1:]:
        bases = code[np.frombuffer(b"".join(record.partition(b"\n")[2].split()), np.uint8)]
        windows.append(bases[: len(bases) // window * window].reshape(-1, window))
    bases = np.concatenate(windows)
    triplets = bases[(bases >= 0).all(1)].reshape(-1, window // 3, 3) @ [16, 4, 1]
    if len(triplets) < 30:
        raise SystemExit(f"{path} has only {len(triplets)} windows of {window} known bases; is it FASTA DNA?")
    return np.apply_along_axis(np.bincount, 1, triplets, minlength=64)


def triplet_components(path):
    return PCA(4).fit_transform(scale(triplet_counts(path)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fasta", type=Path)
    parser.add_argument("--figure", default="genome_tree.png")
    arguments = parser.parse_args()

    X = triplet_components(arguments.fasta)
    # The penalty keeps the wide end of an arm from forking.
    tree = torchid.PrincipalTree(30, branching_penalty=0.01).fit(X)
    branches = tree.predict(X)
    clusters = np.full(len(X), "hub", dtype=object)
    arms = [k for k, path in enumerate(tree.branches_) if np.isin(path, tree.leaves_).any()]
    for number, branch in enumerate(arms, 1):
        clusters[branches == branch] = f"arm {number}"
    print(
        f"{len(X)} windows:",
        *(f"{n} in {name};" for name, n in zip(*np.unique(clusters, return_counts=True), strict=True)),
    )
    tree.plot(X, clusters).figure.savefig(arguments.figure, dpi=150)
