"""The cost of probing every block of distilgpt2: ``python -m benchmarks.probe``.

Needs the ``huggingface`` extra, and downloads the model. ``--steadiness`` adds two runs on other batches.
"""

import re
import sys
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer

import torchid

N_TEXTS = 2000
sentences = dict.fromkeys(re.findall(r"[A-Z][a-z]* [^.]{30,}\.", " ".join(" ".join(topics.values()).split())))
texts = [" ".join(sentence.split()[: 6 + i % 8]) for i, sentence in enumerate(sentences)][:N_TEXTS]
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
model = AutoModel.from_pretrained("distilbert/distilgpt2")


def batches(texts, size, side="right"):
    settings = {
        "padding": True,
        "padding_side": side,
        "truncation": True,
        "max_length": 16,
        "return_tensors": "pt",
    }
    return [tokenizer(texts[start : start + size], **settings) for start in range(0, len(texts), size)]


def overhead(data):
    """Alternates bare and probed passes over the same batches, so that both meet the same machine."""
    bare = 0.0

    def interleaved():
        nonlocal bare
        for batch in data:
            start = time.perf_counter()
            with torch.no_grad():
                twin(**batch)
            bare += time.perf_counter() - start
            yield batch

    twin = AutoModel.from_pretrained("distilbert/distilgpt2")
    twin(**data[0])
    torchid.probe(model, data[:2])
    start = time.perf_counter()
    profile = torchid.probe(model, interleaved())
    probed = time.perf_counter() - start - bare
    print(f"{len(texts):,} texts: bare {bare:.2f} s, probed {probed:.2f} s, overhead {probed / bare - 1:.1%}")
    return profile


def largest_change(profile, data):
    """Over the dimensions and every point of the curves over scales."""
    other = torchid.probe(model, data)
    return max(
        max(
            abs(other[layer].dimension / profile[layer].dimension - 1),
            float((other[layer].scales.dimensions / profile[layer].scales.dimensions - 1).abs().max()),
        )
        for layer in profile.dimensions
    )


profile = overhead(batches(texts, 64))
if "--steadiness" in sys.argv:
    left = largest_change(profile, batches(texts, 17, "left"))
    repeated = largest_change(profile, batches(texts + texts[::4], 100))
    print(f"largest change: {left:.1e} in batches of 17 padded left, {repeated:.1e} with a quarter repeated")
