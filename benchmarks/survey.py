"""Every main feature on varied inputs of three sizes: ``python -m benchmarks.survey``.

Each cell is torchid's time, and in brackets the fastest peer's time over it. Everything runs in one process.
"""

import argparse
import contextlib
import functools
import io
import re
import sysconfig
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

import torchid
from benchmarks import dimension, elastic, neighbors, nn
from benchmarks.harness import duration

SIZES = (200, 2000, 20_000)
_SECONDS = 0.3
# Idle OpenMP threads spin for a while, and would slow a contender that brings its own.
_REST = 0.03


@functools.cache
def sentences():
    """MiniLM embeddings of the sentences in SciPy's, scikit-learn's and pandas's docstrings."""
    from transformers import AutoModel, AutoTokenizer

    cache = Path(__file__).with_name(".sentences.npy")
    if not cache.exists():
        packages = (Path(sysconfig.get_path("purelib"), name) for name in ("scipy", "sklearn", "pandas"))
        words = (word for p in packages for f in sorted(p.rglob("*.py")) for word in f.read_text().split())
        texts = list(dict.fromkeys(re.findall(r"[A-Z][a-z]+ [a-z ,]{25,100}\.", " ".join(words))))
        name = "sentence-transformers/all-MiniLM-L6-v2"
        tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=16, return_tensors="pt")
        with torch.no_grad():
            means = [
                (model(ids, mask).last_hidden_state * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
                for ids, mask in zip(
                    tokens.input_ids.split(250), tokens.attention_mask.split(250), strict=True
                )
            ]
        np.save(cache, torch.cat(means).numpy())
    return np.load(cache)


def digits(n):
    """Beyond the 1,797 images come copies shifted by a pixel or two."""
    images = load_digits().images
    shifts = sorted(np.ndindex(5, 5), key=lambda shift: abs(shift[0] - 2) + abs(shift[1] - 2))
    return np.concatenate([np.roll(images, np.subtract(s, 2), (1, 2)) for s in shifts])[:n].reshape(n, 64)


def smooth(n, dimension, n_features, rng):
    return np.tanh(
        rng.normal(size=(n, dimension)) @ rng.normal(size=(dimension, n_features)) / dimension**0.5
    )


def clustered(n, rng):
    centres = 5 * rng.normal(size=(30, 32))
    return centres[rng.zipf(1.3, n) % 30] + rng.normal(size=(n, 32))


INPUTS = {
    "sentence embeddings x 384": lambda n, rng: sentences()[:n],
    "digits x 64, float64": lambda n, rng: digits(n),
    "clusters x 32": lambda n, rng: clustered(n, rng).astype(np.float32),
    "Cauchy x 12, float64": lambda n, rng: rng.standard_cauchy((n, 12)),
    "noise x 128": lambda n, rng: rng.standard_normal((n, 128), np.float32),
    "wide x 8,000": lambda n, rng: smooth(n // 5, 12, 8000, rng).astype(np.float32),
    "80% copies x 40": lambda n, rng: smooth(n // 5, 6, 40, rng)[rng.integers(n // 5, size=n)].astype("f"),
    "surface x 3, float64": lambda n, rng: smooth(n, 2, 3, rng),
}


def fitted(name, *args, **settings):
    return lambda X: getattr(torchid, name)(*args, **settings).fit(X)


def search(k):
    def peers(X):
        trees = [neighbors.tree_search] * (X.shape[1] <= 16)
        return [functools.partial(peer, k=min(k, len(X) - 1)) for peer in (neighbors.sklearn_search, *trees)]

    return lambda X: torchid.knn(X, min(k, len(X) - 1)), peers


def estimator(name, peer):
    return fitted(name), lambda X: dimension.skdim(peer).values()


def graph(kind):
    peer = functools.partial(elastic.their_graph, kind, 20)
    return fitted(f"Principal{kind}", 20), lambda X: [peer] * (X.size < 300_000)


FEATURES = {
    "`knn`, 10": search(10),
    "`knn`, 150": search(150),
    "TwoNN": estimator("TwoNN", "TwoNN"),
    "MLE": estimator("MLE", "MLE"),
    "PCA": estimator("PCA", "lPCA"),
    "`estimate`": (torchid.estimate, lambda X: []),
    "Loss": (
        functools.partial(nn.our_gradient, k=10),
        lambda X: [functools.partial(nn.cdist_gradient, k=10)],
    ),
    "Hidalgo": (fitted("Hidalgo", random_state=0), lambda X: []),
    "Points": (fitted("PrincipalPoints"), lambda X: [KMeans(8, random_state=0).fit]),
    "Curve": graph("Curve"),
    "Tree": graph("Tree"),
    "Map": (fitted("ElasticMap"), lambda X: []),
}


def best_time(run, X):
    """The best of the runs that fit in `_SECONDS`. A first that only just overruns it is the warm-up."""
    time.sleep(_REST)
    times = []
    while sum(times) < _SECONDS or (len(times) == 1 and times[0] < 10 * _SECONDS):
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            run(X)
        times.append(time.perf_counter() - start)
    return min(times)


def cell(ours, peers, X):
    try:
        seconds = best_time(ours, X)
    except torchid.dimension.TiesError:
        return "ties"
    theirs = []
    for peer in peers(X):
        # Repeated rows make some peers fail.
        with contextlib.suppress(ValueError):
            theirs.append(best_time(peer, X))
    return duration(seconds) + (f" ({min(theirs) / seconds:,.1f}x)" if theirs else "")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("features", nargs="?", default="", help="a pattern for the columns")
    parser.add_argument("inputs", nargs="?", default="", help="a pattern for the rows")
    parser.add_argument("--seed", type=int, default=1, help="of the simulated inputs")
    args = parser.parse_args()
    features = {name: feature for name, feature in FEATURES.items() if re.search(args.features, name)}
    if {"Curve", "Tree"} & set(features):
        elastic.their_graph("Tree", 5, elastic.branching(100, 3))  # Its first call compiles.
    print(f"| Input | {' | '.join(features)} |\n|---|{'--:|' * len(features)}")
    for name, make in INPUTS.items():
        for n in SIZES:
            X = make(n, np.random.default_rng(args.seed))
            title = name.replace(" x ", f", {len(X):,} x ")
            if re.search(args.inputs, title):
                cells = (cell(*feature, X) for feature in features.values())
                print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
