"""Activations of pretrained networks: on natural inputs, and on inputs with a known number of factors.

They need ``transformers`` and its model hub. Each is computed once, and kept in the folder that the variable
``TORCHID_ACTIVATIONS`` names.
"""

import ast
import functools
import os
import re
import sysconfig
import zlib
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from torch.nn import functional as F

N = 1500


@functools.cache
def photos():
    return (torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225


def views(photo, size, x, y, turn, zoom, shear):
    """Square views of a photograph, centred on (x, y) in pixels, ``zoom`` of its pixels to one of theirs."""
    v, u = torch.meshgrid(2 * [torch.arange(size) - size / 2], indexing="ij")
    x, y, turn, zoom, shear = (value[:, None, None] for value in (x, y, turn, zoom, shear))
    u = u + shear * v
    grid = [
        (x + zoom * (turn.cos() * u - turn.sin() * v)) / 320 - 1,
        (y + zoom * (turn.sin() * u + turn.cos() * v)) / 213 - 1,
    ]
    smooth = F.avg_pool2d(photo[None], 2)
    flat = F.grid_sample(smooth, torch.stack(grid, -1).view(1, -1, size, 2), "bilinear", "reflection", False)
    return flat.view(3, -1, size, size).transpose(0, 1).contiguous()


def crops(size, n):
    """Random crops of two photographs."""
    u, zero = torch.rand(3, n // 2), torch.zeros(n // 2)
    return torch.cat(
        [views(photo, size, 640 * u[0], 427 * u[1], zero, 1 + 3 * u[2], zero) for photo in photos()]
    )[torch.randperm(n)]


def posed(size, k, strength):
    """One scene under the first ``k`` of: two shifts, rotation, brightness, zoom, contrast, tints, shear."""
    z = torch.zeros(9, N)
    z[:k] = strength * (2 * torch.rand(k, N) - 1)
    x, y = torch.tensor([240, 170]) + torch.rand(2) * torch.tensor([140, 80])
    photo = photos()[int(torch.randint(2, ()))]
    scale = 128 / size
    images = views(
        photo, size, x + 16 * z[0], y + 16 * z[1], 0.4 * z[2], scale * (0.2 * z[4]).exp(), 0.3 * z[8]
    )
    tint = torch.stack([z[6], z[7], -z[6] - z[7]], 1)[..., None, None]
    return images * (0.4 * z[5]).exp()[:, None, None, None] + 0.7 * z[3][:, None, None, None] + 0.3 * tint


def nudged(start, k, strength, coarse=None):
    """One input plus a Gaussian mix of ``k`` random directions, which are smooth if ``coarse`` is given."""
    directions = torch.randn(k, *start.shape)
    if coarse:
        directions = F.interpolate(directions[..., :coarse, :coarse], start.shape[-2:], mode="bicubic")
    return start + strength * start.std() * torch.tensordot(torch.randn(N, k), directions, 1) / k**0.5


def sentences(n):
    """Distinct sentences from the docstrings of Python's standard library."""
    found = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module):
                parts = re.split(r"(?<=\.) ", " ".join((ast.get_docstring(node) or "").split()))
                found |= {" ".join(part.split()[:10]): part for part in parts if len(part.split()) >= 10}
    found = list(found.values())
    return [found[i] for i in torch.randperm(len(found))[:n]]


@functools.cache
def network(name):
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name).eval()
    return model.encoder if "t5" in name else model


def layers(name, key, values):
    """The class token, or the mean over positions, after a third, two thirds and all of the blocks."""
    parts, extra = [], {"interpolate_pos_encoding": True} if "vit" in name else {}
    for batch in values.split(100):
        states = network(name)(**{key: batch}, output_hidden_states=True, **extra).hidden_states
        picked = [states[round((len(states) - 1) * third / 3)] for third in (1, 2, 3)]
        parts.append(
            [
                h.mean((2, 3)) if h.ndim == 4 else h[:, 0] if key == "pixel_values" else h[:, 1:].mean(1)
                for h in picked
            ]
        )
    return [torch.cat(layer).numpy() for layer in zip(*parts, strict=True)]


def inputs(name, size, poses, nudges, n_natural):
    """Each input's kind, its factors (0 if unknown), the network's name for it, and a function that makes it.

    ``size`` is the side of the images or, if small, the number of tokens.
    """
    if size > 20:
        key = "pixel_values"
        yield "crops", 0, key, lambda: crops(size, n_natural)
        for k, s in poses:
            yield f"posed{s}", k, key, functools.partial(posed, size, k, s)
        for k, s, coarse in nudges:
            yield f"nudged{s}", k, key, lambda k=k, s=s, c=coarse: nudged(posed(size, 2, 1)[0], k, s, c)
        return
    from transformers import AutoTokenizer

    def tokens(n):
        return torch.tensor(
            [ids[:size] for ids in AutoTokenizer.from_pretrained(name)(sentences(n)).input_ids]
        )

    yield "sentences", 0, "input_ids", lambda: tokens(n_natural)
    for k, s, _ in nudges:
        yield (
            f"nudged{s}",
            k,
            "inputs_embeds",
            lambda k=k, s=s: nudged(network(name).get_input_embeddings()(tokens(1)[0, :5]), k, s),
        )


SETS = {
    "calibration": [
        (
            "facebook/dinov2-small",
            42,
            [(2, 1), (2, 0.3), (3, 1), (3, 0.2), (4, 0.5), (5, 0.15), (6, 1), (6, 0.25), (8, 0.4)],
            [(4, 0.3, 6), (8, 0.03, 6), (16, 0.1, None), (24, 0.02, None), (32, 0.3, 6)],
            2000,
        ),
        (
            "sentence-transformers/all-MiniLM-L6-v2",
            10,
            [],
            [(2, 1, 0), (8, 0.1, 0), (8, 1, 0), (16, 0.5, 0), (32, 0.3, 0)],
            3000,
        ),
        (
            "microsoft/resnet-50",
            32,
            [(2, 1), (3, 0.4), (3, 0.15), (4, 1), (4, 0.2), (6, 0.5), (6, 0.1), (9, 1), (9, 0.15)],
            [(2, 0.3, 6), (8, 0.1, None), (12, 0.02, 6), (16, 0.3, 6), (32, 0.05, 6)],
            3000,
        ),
        ("distilbert/distilgpt2", 10, [], [(4, 0.7, 0), (16, 0.7, 0), (32, 0.2, 0)], 2000),
    ],
    "blind": [
        ("google/vit-base-patch16-224", 32, [], [], 1500),
        ("google-t5/t5-small", 8, [], [(3, 0.5, 0), (6, 0.3, 0), (24, 0.3, 0)], 1000),
    ],
}


def activations(which):
    """The name, factors (0 if unknown) and the rows of three layers, for each input in one of the `SETS`."""
    folder = Path(os.environ.get("TORCHID_ACTIVATIONS", "build/activations")) / which
    folder.mkdir(parents=True, exist_ok=True)
    for name, *settings in SETS[which]:
        for kind, k, key, make in inputs(name, *settings):
            path = folder / f"{name.split('/')[1]}_{kind}_k{k}.npz"
            if not path.exists():
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    torch.manual_seed(zlib.crc32(path.name.encode()))
                    np.savez(path, *layers(name, key, make()))
            for third, X in enumerate(np.load(path).values(), 1):
                yield f"{path.stem}, {third}/3", k, X


def subsamples(X, n_repeats):
    """All the rows, ``n_repeats`` draws of 80% of them, and draws of 500, 1,000 and 2,500."""
    rng, n = np.random.default_rng(0), len(X)
    for size in [n, *[int(0.8 * n)] * n_repeats, *(size for size in (500, 1000, 2500) if size < 0.7 * n)]:
        yield X[rng.permutation(n)[:size]]
