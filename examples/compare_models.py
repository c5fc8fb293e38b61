"""GPT-2 beside the model that was distilled from it: ``python examples/compare_models.py [TEXTS]``.

TEXTS is a file with one text per line; without it, sentences of Python's reference manual are used. Needs the
``huggingface`` extra, and downloads the models.
"""

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
from transformers import AutoModel, AutoTokenizer

import torchid

if len(sys.argv) > 1:
    texts = [line for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines() if line.strip()]
else:
    manual = " ".join(" ".join(topics.values()).split())
    texts = list(dict.fromkeys(re.findall(r"[A-Z][a-z]* [^.]{30,}\.", manual)))[:1000]

profiles = {}
for name in ("openai-community/gpt2", "distilbert/distilgpt2"):
    tokens = AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=12)
    model = AutoModel.from_pretrained(name)
    profiles[name.split("/")[1]] = torchid.probe(model, tokens, pooling="last", keep_activations=True)

teacher, student = profiles.values()
print("The most similar block of distilgpt2 for each block of gpt2:")
print(teacher.compare(student).idxmax(axis=1).to_string())

figure = plt.figure(figsize=(12, 8), layout="constrained")
top, bottom = figure.subfigures(2)
ax = top.subplots()
for name, profile in profiles.items():
    profile.plot(ax, label=name)
for measure, ax in zip(("overlap", "imbalance", "cka"), bottom.subplots(1, 3), strict=True):
    teacher.plot_comparison(student, measure, ax).set(xlabel="distilgpt2", ylabel="gpt2")
figure.savefig("compare_models.png", dpi=150)
