"""Dimension against depth in distilgpt2: ``python examples/probe_distilgpt2.py [TEXTS]``.

TEXTS is a file with one text per line; without it, sentences of Python's reference manual are used. Needs the
``huggingface`` extra, and downloads the model.
"""

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoModel, AutoTokenizer

import torchid

if len(sys.argv) > 1:
    texts = [line for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines() if line.strip()]
else:
    texts = re.findall(r"[A-Z][a-z]* [^.]{30,}\.", " ".join(" ".join(topics.values()).split()))

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
model = AutoModel.from_pretrained("distilbert/distilgpt2")
tokens = tokenizer(texts, padding=True, truncation=True, max_length=16, return_tensors="pt")

profile = torchid.probe(model, tokens, pooling=["auto", "mean", "last"])
print(profile)
print("peak:", *profile.peak)
profile.plot().figure.savefig("distilgpt2.png", dpi=150)
