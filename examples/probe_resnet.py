"""Dimension against depth in ResNet-50: ``python examples/probe_resnet.py [IMAGE ...]``.

Without images it uses 64 x 64 crops of the two photographs that scikit-learn ships. Needs the ``huggingface``
extra, and downloads the model.
"""

import sys

import numpy as np
import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from transformers import AutoModelForImageClassification

import torchid

if len(sys.argv) > 1:
    images = np.stack([ImageOps.fit(Image.open(path).convert("RGB"), (224, 224)) for path in sys.argv[1:]])
else:
    photos = load_sample_images().images
    images = np.concatenate(
        [extract_patches_2d(p, (64, 64), max_patches=300, random_state=0) for p in photos]
    )

model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
batches = (
    ((part / 255 - mean) / deviation).permute(0, 3, 1, 2) for part in torch.from_numpy(images).split(50)
)

profile = torchid.probe(model, batches, pooling=["mean", "flatten"])
print(profile)
print("peak:", *profile.peak)
profile.plot().figure.savefig("resnet50.png", dpi=150)
