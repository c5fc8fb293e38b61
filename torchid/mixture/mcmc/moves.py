"""Exact moves that relabel whole regions, which a sweep can only erode from their borders."""

import torch
from torch import Tensor

from torchid.memory import chunks
from torchid.mixture.mcmc.graph import connected_components, segment_sums
from torchid.mixture.mcmc.sweep import Chains
from torchid.sampling import categorical

_LARGEST = 6


def flip_clusters(chains: Chains) -> None:
    """Draw bonds, relabel the bonded clusters, and draw the parameters again.

    Each edge whose ends share a label becomes a bond with probability ``1 - exp(-J)`` (Swendsen and Wang).
    Given the bonds, the edges drop out of the density and each cluster has one free label.
    """
    if len(chains.counts) == 1:
        return
    labels = chains.labels()
    # On many points, one chain at a time keeps the clusters' roots in the CPU's cache.
    few = chunks(len(labels), 8 * labels.shape[1], labels.device)
    clusters = torch.cat([_bonded_clusters(chains, labels[some], chains.coupling[some]) for some in few])
    n_chains, width = len(labels), int(clusters.max()) + 1
    rows = torch.arange(n_chains, device=labels.device)[:, None]
    flat = (clusters + rows * width).flatten()
    sizes = flat.bincount(minlength=n_chains * width).view(n_chains, width).double()

    def cluster_sums(values: Tensor) -> Tensor:
        return segment_sums(values.double().repeat(n_chains), flat, n_chains * width).view_as(sizes)

    sums, field = cluster_sums(chains.statistics), chains.log_weights[..., None].expand(-1, -1, width)
    if chains.field is not None:
        field = field + torch.stack([cluster_sums(values) for values in chains.field])
    if chains.size_term is None:
        offset = chains.model.n_ratios * chains.dimensions.log()
        logits = offset[..., None] * sizes - chains.dimensions[..., None] * sums
        chosen = categorical(logits + field, chains.generator)
    else:
        chosen = torch.zeros_like(sizes, dtype=torch.int64).scatter_(1, clusters, labels)
    _split_or_merge(chains, chosen, torch.stack([sizes, sums]), field)
    chains.set_labels(chosen.gather(1, clusters))


def _bonded_clusters(chains: Chains, labels: Tensor, coupling: Tensor) -> Tensor:
    """``(chains, points)`` clusters, numbered from 0 in each chain."""
    neighbors, n_points = chains.graph.neighbors, labels.shape[1]
    narrow = labels.short()
    same = narrow.index_select(1, neighbors.flatten()).unflatten(1, neighbors.shape) == narrow[..., None]
    uniform = torch.rand(same.shape, generator=chains.generator, device=labels.device)
    bonds = same & (uniform > (-coupling).exp().float()[:, None, None])
    chain, tails, slot = bonds.nonzero(as_tuple=True)
    heads = neighbors.take(slot.add_(tails, alpha=neighbors.shape[1]))
    tails, heads = tails.add(chain, alpha=n_points), heads.add_(chain, alpha=n_points)
    clusters = connected_components(tails, heads, labels.numel()).view_as(labels)
    return clusters - clusters[:, :1]


def _split_or_merge(chains: Chains, chosen: Tensor, totals: Tensor, field: Tensor) -> None:
    """Redraw in place the ``(chains, clusters)`` labels of the largest clusters, one after another.

    With the dimensions and weights integrated out, a cluster can found a component or join another whole.
    ``totals`` holds the clusters' sizes and sums, ``(2, chains, clusters)``, and ``field`` the Potts
    model's ``(components, chains, clusters)`` log prior.
    """
    model, width = chains.model, len(chains.counts)
    components = torch.arange(width, device=chosen.device)
    one_hot = (components[:, None] == components).double()
    held = torch.stack([(totals * (chosen == k)).sum(2) for k in range(width)], 1)
    largest = totals[0].sort(dim=1, descending=True, stable=True).indices[:, :_LARGEST]
    for cluster in largest.split(1, dim=1):
        own = totals.gather(2, cluster.expand(2, -1, -1)).mT
        held = (held - own * one_hot[:, chosen.gather(1, cluster)[:, 0]]).clamp_(min=0)
        counts, sums = torch.stack([held, held + own], 1)
        evidence = model.dimension.log_evidence(counts * model.n_ratios, sums)
        if model.weights is None or chains.size_term is None:
            logits = evidence[1] - evidence[0] + field.gather(2, cluster.expand(width, -1, -1))[..., 0]
        else:
            evidence += chains.size_term(counts, chains.size_term.rewards(chains.coupling))
            options = counts[0][:, None] + one_hot[..., None] * own[0]
            logits = evidence[1] - evidence[0] + model.weights.log_evidence(options, chains.concentration)
        label = categorical(logits, chains.generator)
        held += own * one_hot[:, label]
        chosen.scatter_(1, cluster, label[:, None])
