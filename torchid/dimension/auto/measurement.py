"""What `estimate` measures: neighbour distances and local spectra, at every scale."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchid.dimension.patches import Patches
from torchid.dimension.scales import doubling_ranks
from torchid.memory import budget, chunks
from torchid.neighbors import Cloud, Neighborhood, Space
from torchid.numerics import centred, eigenvalues, inlier_mask, median
from torchid.sparse import SparseRows

ESTIMATE_K = 128
"""The neighbours that `estimate` searches for. Larger scales come from subsamples of the data."""
SAMPLE_ROWS = 2048
"""The rows that stand for the whole cloud."""
_THINNING = 4
_THINNED_QUERIES = 256
# The entries of all the patches' Gram matrices at one scale, within limits on the number of patches.
_ENTRIES, _FEWEST_PATCHES, _MOST_PATCHES = 2**18, 32, 256
# The median over this many rows is untouched by the few that are far out.
_REFERENCES = 7
# Rounding to half precision gives negative eigenvalues up to this share of the largest; geometry gives more.
_NOT_EUCLIDEAN = 1e-3


@dataclass(frozen=True)
class ScaleSample:
    """One scale: ``(queries, k)`` distances among one point in ``thinning``, and ``(patches, k)`` spectra.

    A spectrum holds the eigenvalues of the scatter of a query and those neighbours, largest first. A
    neighbour graph has none.
    """

    thinning: float
    distances: Tensor
    spectra: Tensor | None

    @property
    def rank(self) -> int:
        """How many points of the full data lie within this scale."""
        return round(self.thinning * self.distances.shape[1])


def measure_scales(
    neighborhood: Neighborhood, generator: torch.Generator
) -> Iterator[tuple[list[ScaleSample], Tensor | None]]:
    """One cloud's scales, at ranks that double, and the spectrum of a sample of the whole cloud.

    Distances that are not Euclidean may be the squares of some that are, as counts of differing features are.
    They are measured a second time, by their roots.
    """
    cloud, patches = neighborhood.cloud()[0], Patches.of(neighborhood)
    order = torch.randperm(len(patches.centres), generator=generator, device=generator.device).to(
        cloud.device
    )
    patches, rows = patches.some(order), shuffled_rows(neighborhood, generator)
    searches = [(patches, neighborhood.distances[order], 1.0)]
    if cloud.is_graph:
        yield _samples(searches, None), None
        return
    size = len(rows) // _THINNING
    while size > ESTIMATE_K:
        lengths, members = _search_among(cloud, rows[:size], min(ESTIMATE_K, size // 2))
        if not lengths.isfinite().all():
            # One of the stated groups holds nearly all of this subsample.
            break
        searches.append(
            (replace(patches, centres=rows[: len(members)], members=members), lengths, len(rows) / size)
        )
        size //= _THINNING
    whole = inlier_patch(patches, rows[:SAMPLE_ROWS])
    for power in (1, 0.5):
        spectrum = _whole_spectrum(whole, power)
        yield _samples(searches, power), _without_errors(spectrum, whole.members.shape[1] - 1)[0]
        if spectrum[0, -1] > -_NOT_EUCLIDEAN * spectrum[0, 0]:
            return


def shuffled_rows(neighborhood: Neighborhood, generator: torch.Generator) -> Tensor:
    """The rows of the source that are points, in random order."""
    rows = torch.randperm(int(neighborhood.n_points), generator=generator, device=generator.device)
    rows = rows.to(neighborhood.distances.device)
    return rows if neighborhood.kept is None else neighborhood.kept[rows]


def _search_among(cloud: Cloud, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Lengths and source rows of the neighbours that the first few of ``rows`` have among them all."""
    source, asked = cloud.points[0], rows[None, :_THINNED_QUERIES]
    if cloud.space.metric == "precomputed" or 8 * len(rows) * source.shape[1] > budget(cloud.device):
        mask = torch.zeros(len(source), dtype=torch.bool, device=cloud.device).index_fill_(0, rows, True)
        lengths, indices = cloud.restricted(mask[None]).neighbors(k, asked)
        return lengths[0], indices[0]
    # In the source's order, ties go to the same neighbours as they do under a mask.
    rows = rows.sort().values
    labels = None if cloud.labels is None else cloud.labels[:, rows]
    few = Cloud(source[rows.to(source.device)][None], cloud.space, None, cloud.device, labels=labels)
    lengths, indices = few.neighbors(k, torch.searchsorted(rows, asked))
    return lengths[0], rows[indices[0]]


def _samples(searches: list[tuple[Patches, Tensor, float]], power: float | None) -> list[ScaleSample]:
    """The scales of each search that lie beyond those of the one before. Without a power, no spectra."""
    samples: list[ScaleSample] = []
    for patches, lengths, thinning in searches:
        # A far-out point, from which all others are about equally far, says nothing of the manifold.
        kept = (lengths[:, 0] > 0) & inlier_mask(lengths[:, 1])
        lengths = lengths[kept].double() ** (power or 1)
        members = torch.cat([patches.centres[:, None], patches.members], 1)[kept]
        for k in doubling_ranks(lengths.shape[1]):
            if thinning == 1 or k * thinning > 1.4 * samples[-1].rank:
                some = members[: min(max(_ENTRIES // k**2, _FEWEST_PATCHES), _MOST_PATCHES), : k + 1]
                few = replace(patches, centres=some[:, 0], members=some)
                spectra = None if power is None else _without_errors(_spectra(few, power), k)
                samples.append(ScaleSample(thinning, lengths[:, :k], spectra))
    return samples


def _spectra(patches: Patches, power: float) -> Tensor:
    """Each patch's eigenvalues. Without coordinates, from this power of the distances among its members."""
    metric = patches.space.metric

    def spectrum(some: Patches) -> Tensor:
        if metric not in ("precomputed", "hamming"):
            values = some.spectrum()
            return torch.nn.functional.pad(values, (0, some.members.shape[1] - values.shape[1]))
        data = some.data(some.members).double()
        distances = torch.cdist(data, data, 0) if metric == "hamming" else data / some.unit
        return eigenvalues(centred(distances.pow(2 * power).div_(-2)))

    return patches.map(spectrum)


def _without_errors(spectra: Tensor, k: int) -> Tensor:
    """The first ``k`` eigenvalues of each patch, with 0 for those that are only errors."""
    # Distances that are rounded, or not Euclidean, give negative eigenvalues, and as large positive errors.
    return (spectra * ((spectra > -2 * spectra[:, -1:]) | (spectra == spectra[:, :1])))[:, :k]


def inlier_patch(patches: Patches, rows: Tensor) -> Patches:
    """One patch of the rows that are not far out, which would dwarf the others in a spectrum."""
    references = replace(patches, centres=rows, members=rows[:_REFERENCES].expand(len(rows), -1))
    squares = references.map(lambda some: median(some.gram().diagonal(0, 1, 2), 1)[:, 0])
    rows = rows[inlier_mask(squares.sqrt())]
    return replace(patches, centres=rows[:1], members=rows[None])


def _whole_spectrum(whole: Patches, power: float) -> Tensor:
    if is_wide(whole.source, whole.space, whole.members.shape[1]):
        return eigenvalues(centred(_gram(whole.source, whole.members[0])[0]))[None]
    return _spectra(whole, power)


def is_wide(points: Tensor, space: Space, n_rows: int) -> bool:
    """Whether the products of so many rows are cheaper to hold and to use than their features."""
    return space == Space() and not isinstance(points, SparseRows) and 2 * n_rows < points.shape[-1]


def _gram(points: Tensor, rows: Tensor, mask: Tensor | None = None) -> tuple[Tensor, float]:
    """The float64 products of some rows' offsets from a median, a few features at a time, and their unit."""
    device, present = rows.device, rows if mask is None else rows[mask]
    references = points[present[:_REFERENCES].to(points.device)].to(device, torch.float64)
    # About a median, far from the origin and from outliers, the products don't cancel.
    centre = median(references, 0)[0]
    unit = float((references - centre).abs().max()) or 1.0
    gram, rows = centre.new_zeros(len(rows), len(rows)), rows.to(points.device)
    for part in chunks(points.shape[1], 8 * len(rows), device, least=256):
        offsets = (points[rows, part].to(device, torch.float64) - centre[part]).div_(unit)
        gram.addmm_(offsets, offsets.T)
    return gram, unit


def distance_matrix(cloud: Cloud) -> Tensor:
    """One cloud's ``(points, points)`` Euclidean distances, in the memory of one such matrix."""
    rows = torch.arange(cloud.size, device=cloud.device)
    gram, unit = _gram(cloud.points[0], rows, None if cloud.mask is None else cloud.mask[0])
    norms = gram.diagonal().clone()
    for part in chunks(len(rows), 24 * len(rows), cloud.device):
        sums = norms[part, None] + norms
        squares = sums.sub(gram[part], alpha=2)
        gram[part] = squares.masked_fill_(squares < 1e-14 * sums, 0).sqrt_().mul_(unit)
    return gram
