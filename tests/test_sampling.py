import pytest
import torch
from scipy import special, stats

from torchid.sampling import categorical, log_dirichlet, log_gamma, make_generator, truncated_gamma

N = 20_000


def filled(value, device, *shape):
    return torch.full((N, *shape), float(value), dtype=torch.float64, device=device)


@pytest.mark.parametrize("shape", [1e-3, 0.3, 1, 500])
def test_log_gamma(shape, device):
    draws = log_gamma(filled(shape, device), make_generator(0, device))
    assert stats.kstest(draws.cpu(), stats.loggamma(shape).cdf).pvalue > 1e-4


def test_sparse_dirichlet_draws_sit_at_the_corners(device):
    draws = log_dirichlet(filled(1e-3, device, 3), make_generator(0, device)).cpu()
    assert draws.isfinite().all()
    for level in (1e-300, 1e-30, 0.5, 0.99):
        below = int((draws[:, 0].exp() < level).sum())
        assert stats.binomtest(below, N, special.betainc(1e-3, 2e-3, level)).pvalue > 1e-4


@pytest.mark.parametrize(
    ("shape", "rate"), [(0.2, 1), (1, 0.001), (5, 1), (400, 96), (400, 98), (400, 110), (1e6, 2.45e5)]
)
def test_truncated_gamma(shape, rate, device):
    draws = truncated_gamma(filled(shape, device), filled(rate, device), 4.0, make_generator(0, device)).cpu()
    assert draws.max() < 4
    uniform = special.gammainc(shape, rate * draws.numpy()) / special.gammainc(shape, rate * 4)
    assert stats.kstest(uniform, "uniform").pvalue > 1e-4


def test_categorical_never_draws_an_impossible_index(device):
    shares = torch.tensor([0, 0.2, 0, 0.8, 0], device=device)
    counts = categorical(shares.log()[:, None].expand(-1, N), make_generator(0, device)).bincount(minlength=5)
    assert counts[::2].sum() == 0
    assert stats.binomtest(int(counts[1]), N, 0.2).pvalue > 1e-4
