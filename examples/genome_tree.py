"""The seven clusters of a bacterial genome, from a FASTA file, as a metro map.

A window inside a gene is read in one of three frames on one of two strands, and each of the six has its own
triplet frequencies. They form six arms, with the non-coding windows at the hub. Without a file, a genome
is simulated.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

import torchid


def simulated_fasta(n_genes=200):
    """Genes with one codon bias on either strand, between stretches of random bases."""
    rng, parts = np.random.default_rng(0), []
    usage = rng.dirichlet(np.ones(64))
    for _ in range(n_genes):
        gene = (rng.choice(64, rng.integers(200, 700), p=usage)[:, None] // [16, 4, 1] % 4).ravel()
        parts += [gene if rng.random() < 0.5 else 3 - gene[::-1], rng.integers(4, size=rng.integers(400))]
    return b">simulated\n" + np.frombuffer(b"ACGT", np.uint8)[np.concatenate(parts)].tobytes()


def triplet_counts(fasta, window=300):
    """``(windows, 64)`` counts of non-overlapping triplets. Windows with unknown bases are left out."""
    code = np.full(256, -1)
    code[list(b"ACGTacgt")] = np.arange(8) % 4
    windows = [np.zeros((0, window), dtype=int)]
    for record in (b"\n" + fasta).split(b"\n>")[1:]:
        bases = code[np.frombuffer(b"".join(record.partition(b"\n")[2].split()), np.uint8)]
        windows.append(bases[: len(bases) // window * window].reshape(-1, window))
    bases = np.concatenate(windows)
    triplets = bases[(bases >= 0).all(1)].reshape(-1, window // 3, 3) @ [16, 4, 1]
    if len(triplets) < 30:
        raise SystemExit(
            f"The file has only {len(triplets)} windows of {window} known bases; is it FASTA DNA?"
        )
    return np.apply_along_axis(np.bincount, 1, triplets, minlength=64)


def triplet_components(fasta):
    return PCA(4).fit_transform(scale(triplet_counts(fasta)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fasta", nargs="?", type=Path)
    parser.add_argument("--figure", default="genome_tree.png")
    arguments = parser.parse_args()

    X = triplet_components(arguments.fasta.read_bytes() if arguments.fasta else simulated_fasta())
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
