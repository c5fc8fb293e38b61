from collections import OrderedDict

import torch
from torch import nn


def flat(n, dimension, n_features=8):
    return torch.randn(n, dimension) @ torch.linalg.qr(torch.randn(n_features, dimension)).Q.T


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout())

    def forward(self, x):
        return x + self.net(x), None


class Reader(nn.Module):
    """A causal sequence model with Hugging Face's arguments."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(500, 12), nn.Embedding(20, 12)
        self.blocks = nn.ModuleList([Block(12), Block(12)])

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, labels=None):
        assert labels is None
        x = self.words(input_ids) + self.places.weight[: input_ids.shape[1]]
        x = (x * attention_mask[..., None]).cumsum(1)
        for block in self.blocks:
            x = block(x)[0]
        return OrderedDict(loss=x.mean(), last_hidden_state=x)


def texts(n=120, shortest=3):
    return [torch.randint(1, 500, (length,)) for length in torch.randint(shortest, 12, (n,)).tolist()]


def padded(rows, size, side="right"):
    for start in range(0, len(rows), size):
        ids = nn.utils.rnn.pad_sequence(rows[start : start + size], batch_first=True, padding_side=side)
        yield {
            "input_ids": ids,
            "attention_mask": (ids > 0).long(),
            "labels": ids,
            "source": ["a"] * len(ids),
        }


def alone(model, rows):
    with torch.no_grad():
        return [model.eval()(row[None], torch.ones(1, len(row)))["last_hidden_state"][0] for row in rows]
