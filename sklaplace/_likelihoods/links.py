"""From a Gaussian over logits to class probabilities."""

import math

import torch
import torch.nn.functional as F
from scipy import special, stats
from torch import Tensor

from sklaplace._data.rows import slices
from sklaplace._likelihoods.gaussian import Gaussian

#: On a GPU torch decomposes larger matrices one by one, which the CPU does sooner.
_LARGEST_BATCHED = 32


def log_softmax(logits: Tensor) -> Tensor:
    """Return log-probabilities along the last axis. A single logit is the second class's."""
    logits = F.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits
    if logits.ndim == 2 and logits.shape[1] < 32 < len(logits):  # A short last axis is slow.
        return logits.T.log_softmax(0).T
    return logits.log_softmax(-1)


def entropy(log_probabilities: Tensor) -> Tensor:
    """Return the entropy along the last axis, in nats."""
    return torch.special.entr(log_probabilities.exp()).sum(-1)


def probit(latent: Gaussian) -> Tensor:
    """Return log-probabilities by the probit approximation, centred if the view is."""
    mean = latent.mean
    if latent.view == "centered":
        mean = mean - mean.mean(1, keepdim=True)
    return log_softmax(mean * (1 + math.pi / 8 * latent.variance).rsqrt())


def normal_draws(n_draws: int, size: int, seed: int, device: torch.device) -> Tensor:
    """Return ``(n_draws, size)`` standard normal points: quasi-random, and in opposite pairs.

    All rows share them, so a row's result does not depend on its place in a call.
    """
    n_pairs = (n_draws + 1) // 2
    if size <= stats.qmc.Sobol.MAXDIM:
        points = stats.qmc.Sobol(size, rng=seed).random_base2(math.ceil(math.log2(n_pairs)))
    else:
        points = stats.qmc.LatinHypercube(size, rng=seed).random(n_pairs)
    half = torch.from_numpy(special.ndtri(points[:n_pairs].clip(1e-12, 1 - 1e-12)))
    return torch.cat([half, -half])[:n_draws].to(device)


def monte_carlo(latent: Gaussian, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Average over samples of a joint Gaussian: return log E[p], and E[entropy of p]."""
    means, entropies = [], []
    for part in slices(len(latent.mean), 4 * draws.numel()):
        samples = log_softmax(latent.mean[part, None] + draws @ _roots(latent.covariance[part]))
        means.append(samples.logsumexp(1) - math.log(len(draws)))
        entropies.append(entropy(samples).mean(1))
    return torch.cat(means), torch.cat(entropies)


def _roots(covariances: Tensor) -> Tensor:
    """Return the symmetric roots, which are unique and continuous: rounding barely moves them."""
    large = covariances.shape[-1] > _LARGEST_BATCHED
    values, basis = torch.linalg.eigh(covariances.cpu() if large else covariances)
    return ((basis * values.clamp_min(0).sqrt()[:, None]) @ basis.mT).to(covariances.device)
