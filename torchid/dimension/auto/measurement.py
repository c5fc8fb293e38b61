"""What `estimate` measures: neighbour distances and local spectra, at every scale."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchid.dimension.patches import Patches
from torchid.dimension.scales import doubling_ranks
from torchid.memory import budget, chunks
from torchid.neighbors import Cloud, Neighborhood
from torchid.numerics import median

ESTIMATE_K = 128
"""The neighbours that `estimate` searches for. Larger scales come from thinned copies of the data."""
_THINNING = 4
_THINNED_QUERIES = 256
_WHOLE = 2048
_OUTLIER_RATIO = 1000
# The entries of all the patches' Gram matrices at one scale, within limits on the number of patches.
_ENTRIES, _FEWEST_PATCHES, _MOST_PATCHES = 2**18, 32, 256


@dataclass(frozen=True)
class ScaleSample:
    """One scale.

    Attributes:
        thinning: one point in this many was kept.
        distances: ``(queries, k)`` to the neighbours among those.
        spectra: ``(patches, k)`` eigenvalues of the scatter of a query and these neighbours, largest first,
            as shares of the neighbours' summed squared distances.
    """

    thinning: float
    distances: Tensor
    spectra: Tensor

    @property
    def rank(self) -> int:
        """How many points of the full data lie within this scale."""
        return round(self.thinning * self.distances.shape[1])


def _spectra(patches: Patches, members: Tensor) -> Tensor:
    """``(patches, k)`` for ``(patches, k + 1)`` rows of the source. A missing direction has variance 0."""
    spectra = replace(patches, centres=members[:, 0], members=members).map(Patches.spectrum)
    # Distances that are rounded, or not Euclidean, give negative eigenvalues, and as large positive errors.
    spectra = spectra * (spectra > -2 * spectra[:, -1:])
    return torch.nn.functional.pad(spectra, (0, members.shape[1] - 1 - spectra.shape[1]))


def _rungs(patches: Patches, lengths: Tensor, thinning: float, above: int) -> list[ScaleSample]:
    """The rungs beyond the rank ``above``, from patches in random order and their members' lengths."""
    # A stray point, from which all others are about equally far, says nothing of the manifold.
    nearest = lengths[:, 0].sort().values
    apart = (lengths[:, 0] > 0) & (lengths[:, 0] <= _OUTLIER_RATIO * nearest[int(0.99 * (len(nearest) - 1))])
    lengths, members = (
        lengths[apart].double(),
        torch.cat([patches.centres[:, None], patches.members], 1)[apart],
    )
    if patches.space.metric == "hamming":
        # The number of differing features is a squared length.
        lengths = (lengths * patches.source.shape[1]).sqrt()
    rungs = []
    for k in doubling_ranks(lengths.shape[1]):
        if k * thinning > 1.4 * above:
            n_patches = min(max(_ENTRIES // k**2, _FEWEST_PATCHES), _MOST_PATCHES)
            squares = (lengths[:n_patches, :k] / patches.unit).square().sum(1, keepdim=True)
            rungs.append(
                ScaleSample(
                    thinning, lengths[:, :k], _spectra(patches, members[:n_patches, : k + 1]) / squares
                )
            )
    return rungs


def _search_among(patches: Patches, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Lengths and source rows of the neighbours that the first few of ``rows`` have among them all."""
    source, space, device = patches.source, patches.space, rows.device
    asked = rows[None, :_THINNED_QUERIES]
    if space.metric == "precomputed" or 8 * len(rows) * source.shape[1] > budget(device):
        mask = torch.zeros(len(source), dtype=torch.bool, device=device).index_fill_(0, rows, True)
        lengths, indices = Cloud(source[None], space, mask[None], device).neighbors(k, asked)
        return lengths[0], indices[0]
    # In the source's order, ties go to the same neighbours as they do under a mask.
    rows = rows.sort().values
    cloud = Cloud(source[rows.to(source.device)][None], space, None, device)
    lengths, indices = cloud.neighbors(k, torch.searchsorted(rows, asked))
    return lengths[0], rows[indices[0]]


def distance_matrix(cloud: Cloud) -> Tensor:
    """One cloud's ``(points, points)`` Euclidean distances, from float64 products in chunks."""
    points, device = cloud.points[0], cloud.device
    rows = torch.arange(len(points), device=device)
    sample = (rows if cloud.mask is None else rows[cloud.mask[0]])[:15].to(points.device)
    # About a median, far from the origin and from outliers, the products don't cancel.
    centre = median(points[sample].to(device, torch.float64), 0)[0]
    unit = float((points[sample].to(device, torch.float64) - centre).abs().max()) or 1.0
    gram = centre.new_zeros(len(points), len(points))
    for part in chunks(points.shape[1], 8 * min(len(points), 1024), device):
        offsets = (points[:, part].to(device, torch.float64) - centre[part]).div_(unit)
        gram.addmm_(offsets, offsets.T)
    sums = gram.diagonal() + gram.diagonal()[:, None]
    squares = sums.sub(gram, alpha=2)
    return squares.masked_fill_(squares < 1e-14 * sums, 0).sqrt_().mul_(unit)


def measure_scales(
    neighborhood: Neighborhood, generator: torch.Generator
) -> tuple[list[ScaleSample], Tensor]:
    """One cloud's rungs, at ranks that double, and the spectrum of a sample of the whole cloud."""
    n_points, device = int(neighborhood.n_points), neighborhood.distances.device
    patches = Patches.of(neighborhood)
    order = torch.randperm(len(patches.centres), generator=generator, device=generator.device).to(device)
    patches = patches.some(order)
    rungs = _rungs(patches, neighborhood.distances[order], 1, 0)

    rows = torch.randperm(n_points, generator=generator, device=generator.device).to(device)
    rows = rows if neighborhood.kept is None else neighborhood.kept[rows]
    size = n_points // _THINNING
    while size > ESTIMATE_K:
        lengths, members = _search_among(patches, rows[:size], min(ESTIMATE_K, size // 2))
        thinned = replace(patches, centres=rows[: len(members)], members=members)
        rungs += _rungs(thinned, lengths, n_points / size, rungs[-1].rank)
        size //= _THINNING
    return rungs, _spectra(patches, rows[None, :_WHOLE])[0]
