"""An autoencoder of the digits whose bottleneck is an elastic map: ``python examples/elastic_bottleneck.py``.

The decoder sees only each code's nearest point on the map, so two map coordinates describe a digit.
"""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import torchid
from torchid.nn import ElasticLayer

torch.manual_seed(0)
X, y = load_digits(return_X_y=True)
train, held_out, _, labels = train_test_split(torch.tensor(X / 16, dtype=torch.float32), y, random_state=0)
# The normalisation fixes the codes' scale; otherwise shrinking them is the cheapest way to a low energy.
encoder = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 8), nn.BatchNorm1d(8, affine=False))
decoder = nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 64))


def fit(bottleneck, penalty, steps):
    model = nn.Sequential(encoder, bottleneck, decoder).train()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        batch = train[torch.randperm(len(train))[:128]]
        codes = encoder(batch)
        loss = (decoder(bottleneck(codes)) - batch).square().mean() + penalty(codes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.eval()


# Train without the map, lay a map through the codes, then train everything together.
fit(nn.Identity(), lambda codes: 0, 500)
emap = torchid.ElasticMap((8, 8), border=1).fit(encoder(train))
layer = ElasticLayer.from_estimator(emap, output="projection")
model = fit(layer, lambda codes: 0.005 * layer.energy(codes), 1000)

with torch.no_grad():
    print(f"held-out error through the map: {(model(held_out) - held_out).square().mean():.4f}")
    places, tiles = layer.transform(encoder(held_out)), decoder(layer.nodes).view(8, 8, 8, 8)
figure, (left, right) = plt.subplots(1, 2, figsize=(11, 5), layout="constrained")
dots = left.scatter(*places.numpy().T, c=labels, cmap="tab10", s=14)
left.legend(*dots.legend_elements(), loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
left.set(title="held-out digits on the map", aspect="equal")
sheet = nn.functional.pad(tiles, (1, 1, 1, 1)).flip(1).permute(1, 2, 0, 3).reshape(80, 80)
right.imshow(sheet.numpy(), cmap="gray_r", vmin=0, vmax=1)
right.set(title="the nodes, decoded", xticks=[], yticks=[])
figure.savefig("elastic_bottleneck.png", dpi=150)
