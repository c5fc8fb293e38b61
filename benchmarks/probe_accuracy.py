"""Whether the default profile repeats on other inputs: ``python -m benchmarks.probe_accuracy [MODEL ...]``.

Each model runs once on 3,000 inputs. Its activations are then cut into disjoint halves several times, and
each half is probed on its own. Needs the ``huggingface`` extra, and downloads the models.
"""

import ast
import re
import sys
import sysconfig
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torchid

# The tokens of each text, or the side of each image.
MODELS = {
    "distilbert/distilgpt2": 12,
    "google-t5/t5-small": 12,
    "facebook/dinov2-small": 56,
    "microsoft/resnet-50": 48,
}
N_INPUTS, N_CUTS = 3000, 10


def sentences(n_texts):
    """Distinct sentences of ten words or more from the docstrings of Python's standard library."""
    found, root = {}, Path(sysconfig.get_path("stdlib"))
    packages = ("asyncio", "email", "http", "importlib", "logging", "unittest", "urllib", "xml")
    for path in sorted(
        [*root.glob("*.py"), *(path for name in packages for path in (root / name).rglob("*.py"))]
    ):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                parts = re.split(r"(?<=\.) ", " ".join((ast.get_docstring(node) or "").split()))
                found |= {tuple(part.split()[:8]): part for part in parts if len(part.split()) >= 10}
    return np.random.default_rng(0).permutation(list(found.values()))[:n_texts].tolist()


def crops(n_images, side):
    """Patches of the two photographs that scikit-learn ships, normalised."""
    from sklearn.datasets import load_sample_images
    from sklearn.feature_extraction.image import extract_patches_2d

    patches = [
        extract_patches_2d(photo, (side, side), max_patches=n_images // 2, random_state=0)
        for photo in load_sample_images().images
    ]
    return (torch.from_numpy(np.concatenate(patches)).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225


def activations(name):
    from transformers import AutoModel, AutoTokenizer

    model, size = AutoModel.from_pretrained(name), MODELS.get(name, 12)
    if model.main_input_name == "pixel_values":
        inputs = crops(N_INPUTS, size)
    else:
        inputs = AutoTokenizer.from_pretrained(name)(sentences(N_INPUTS), truncation=True, max_length=size)
    model = model.encoder if model.config.is_encoder_decoder else model
    return torchid.probe(model, inputs, estimator=len, n_splits=0, keep_activations=True).activations()


class Replay(nn.Module):
    """A model whose layers give out stored activations for the numbers of their rows."""

    def __init__(self, stored):
        super().__init__()
        self.layers = nn.ModuleList(nn.Embedding.from_pretrained(rows) for rows in stored)

    def forward(self, rows):
        return [layer(rows) for layer in self.layers]


def agreement(stored, n_cuts=N_CUTS):
    """A table row: the shares of layers, or of cuts, on which the two halves agree in each sense."""
    model, generator, scores = Replay(stored), torch.Generator().manual_seed(0), []
    for _ in range(n_cuts):
        halves = torch.randperm(len(stored[0]), generator=generator).tensor_split(2)
        profiles = [torchid.probe(model, [rows], nn.Embedding, keep_activations=False) for rows in halves]
        a, b = (profile.to_frame() for profile in profiles)
        peaks = [profile.peak for profile in profiles]
        scores.append(
            [
                (a.dimension.between(b.low, b.high).mean() + b.dimension.between(a.low, a.high).mean()) / 2,
                ((a.low <= b.high) & (b.low <= a.high)).mean(),
                (a.high / a.dimension).mean() - 1,
                a.estimator[0] == b.estimator[0],
                peaks[0][0] == peaks[1][0],
                bool(set(peaks[0]) & set(peaks[1])),
                (len(peaks[0]) + len(peaks[1])) / 2,
            ]
        )
    *shares, n_peak = np.mean(scores, 0)
    return " | ".join(f"{share:.0%}" for share in shares) + f" | {n_peak:.1f} of {len(stored)}"


if __name__ == "__main__":
    print(
        "| Model | Inside the other's bar | Bars overlap | Bar, either side | Same rank | Same highest layer "
        "| Peaks share a layer | Layers in the peak |\n|---|--:|--:|--:|--:|--:|--:|--:|"
    )
    for name in sys.argv[1:] or MODELS:
        print(f"| {name} | {agreement(list(activations(name).values()))} |", flush=True)
