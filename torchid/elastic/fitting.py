"""Minimising the energy at fixed springs: by EM, or by gradient steps on mini-batches."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchid.cuda_graphs import CudaGraphStep
from torchid.distributed import all_reduce_sum
from torchid.elastic.assignment import assign, closeness, data_energy, sum_by_owner
from torchid.elastic.data import Rows
from torchid.elastic.energy import Springs
from torchid.elastic.solver import ElasticMatrix, anchors, best_nodes
from torchid.memory import check_memory, chunk_rows
from torchid.progress import progress_bar

# Given the owners the energy is quadratic, so any stride below 2 lowers it. Long strides speed up the slow
# drift of nodes along the data; the plain one settles them before convergence is judged.
_STRIDES = (1.8, 1.8, 1.0)
_REFINEMENTS = 3
_EPOCH = 50


@dataclass
class Fit:
    """Nodes, the ``(nodes + 1, width)`` sums that they own, and the energy before and after each step."""

    nodes: Tensor
    sums: Tensor
    energies: list[float]
    converged: bool


class Problem:
    """The energy of ``n_nodes`` nodes on a cloud, with a trimming radius; the first ``n_fixed`` stay put."""

    def __init__(
        self, cloud: Rows, springs: Springs, n_nodes: int, radius: float = math.inf, n_fixed: int = 0
    ) -> None:
        self.cloud, self.radius = cloud, radius
        sparse = springs.matrix(n_nodes)
        self.springs = Springs(*(part.to(cloud.device) for part in springs))
        self.matrix = ElasticMatrix.from_sparse(sparse, cloud.device)
        self.anchor = anchors(n_nodes, n_fixed, sparse.diagonal().max(), cloud.device)

    def energy(self, nodes: Tensor, sums: Tensor) -> Tensor:
        features = nodes.split(chunk_rows(24 * self.springs.index.numel(), nodes.device), 1)
        return sum(map(self.springs.energy, features), data_energy(sums, nodes, self.radius))

    def em_step(
        self, nodes: Tensor, sums: Tensor, energy: Tensor, stride: Tensor, dtype: torch.dtype
    ) -> None:
        """Move the nodes, then find their points and the energy, all in place and without a host read."""
        nodes.lerp_(best_nodes(self.matrix, sums[:-1], nodes, self.anchor, _REFINEMENTS), stride)
        sums.copy_(self.cloud.sums(nodes, self.radius, dtype))
        energy.copy_(self.energy(nodes, sums))

    def relax(self, nodes: Tensor, tol: float, max_iter: int, progress: bool | None = False) -> Fit:
        """EM from ``nodes``, until a step lowers the energy by less than ``tol`` of it."""
        cloud, nodes = self.cloud, nodes.clone(memory_format=torch.contiguous_format)
        sums = cloud.checked_sums(nodes, self.radius)
        energy, stride = self.energy(nodes, sums), nodes.new_ones(())

        @functools.cache
        def launcher(dtype: torch.dtype) -> Callable[[], None]:
            step = functools.partial(self.em_step, nodes, sums, energy, stride, dtype)
            # A CUDA graph can hold neither a copy from pageable memory nor a sum over gloo.
            return (
                CudaGraphStep(step, cloud.device) if cloud.rows is not None and cloud.group is None else step
            )

        energies, converged = [float(energy)], False
        with progress_bar(None, "Elastic fit", progress) as bar:
            while not converged and len(energies) <= max_iter:
                launch, recent = launcher(cloud.precision_for(nodes, sums)), []
                for length in _STRIDES[-(max_iter + 1 - len(energies)) :]:
                    stride.fill_(length)
                    launch()
                    recent.append(energy.clone())
                energies += torch.stack(recent).tolist()
                fall = energies[-1 - len(recent)] - energies[-1]
                converged = fall <= len(recent) * tol * energies[-1] + 1e-15
                bar.update(len(recent))
        return Fit(nodes, sums, energies, converged)

    def descend(
        self, nodes: Tensor, tol: float, max_iter: int, batch_size: int, generator: torch.Generator
    ) -> Fit:
        """Gradient steps on random batches, preconditioned by the springs and the nodes' running masses.

        The energy is measured after each epoch of 50 steps. The rate halves whenever it has stopped falling,
        and the fit has converged when the rate is small and the energy steady.
        """
        cloud, size = self.cloud, self.cloud.n_features
        check_memory(
            8 * batch_size * (len(nodes) + 3 * cloud.width), f"batch_size={batch_size:,}", cloud.device
        )
        sums = cloud.checked_sums(nodes, self.radius)
        masses, energies = sums[:-1, size + 1], [float(self.energy(nodes, sums))]
        rate, converged = 0.5, False
        while not converged and len(energies) <= max_iter:
            for _ in range(_EPOCH):
                batch = self._batch_sums(nodes, batch_size, generator)
                masses = masses.lerp(batch[:, size + 1], rate)
                seen = batch[:, size + 1, None] if cloud.width == size + 2 else batch[:, size + 2 :]
                # With P = L + diag(masses) and the batch's gradient g, this solves for nodes - P^-1 g / 2.
                pull = batch[:, :size] + ((masses + self.anchor)[:, None] - seen) * nodes
                nodes = nodes.lerp(self.matrix.factorize(masses + self.anchor)(pull), rate)
            sums = cloud.checked_sums(nodes, self.radius)
            energies.append(float(self.energy(nodes, sums)))
            drop = (energies[-2] - energies[-1]) / max(energies[-1], 1e-15)
            converged = rate < 0.01 and abs(drop) <= 3 * tol
            rate /= 2 if drop <= 3 * tol else 1
        return Fit(nodes, sums, energies, converged)

    def _batch_sums(self, nodes: Tensor, batch_size: int, generator: torch.Generator) -> Tensor:
        """An unbiased estimate of the nodes' sums from ``batch_size`` rows of each rank."""
        cloud = self.cloud
        shape = (batch_size if cloud.n_rows else 0,)
        index = torch.randint(max(1, cloud.n_rows), shape, generator=generator, device=cloud.device)
        rows = cloud.take(index)
        owner = assign(closeness(rows, nodes), self.radius)[1]
        sums = sum_by_owner(
            rows if cloud.weights is None else rows * cloud.weights[index], owner, len(nodes) + 1
        )
        return all_reduce_sum(sums[:-1] * (cloud.n_rows / batch_size / cloud.mass), cloud.group)
