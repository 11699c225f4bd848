"""RGPR's posterior: any other one, with the spline kernel's variance added to every output."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sklaplace._base.model import Model
from sklaplace._base.posterior import Posterior
from sklaplace._data.rows import Rows
from sklaplace._likelihoods.base import LikelihoodModel
from sklaplace._likelihoods.categorical import Categorical
from sklaplace._likelihoods.gaussian import Gaussian, Normals, View
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._methods.rgpr.edges import Edges
from sklaplace._methods.rgpr.kernel import RandomSplines, knots_up_to, spline_kernel
from sklaplace._methods.rgpr.spline import SplineFeatures
from sklaplace._methods.rgpr.tuning import LossTerm, for_classes, for_values, tune_kernel_variance
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved
from sklaplace._training.context import FitContext

_OUTLIER_WEIGHT = 0.5
_MOST_OUTLIERS = 5000
#: The numbers that evaluating ``RandomSplines`` holds for each unit of a row.
_MEMORY_PER_UNIT = 24


@saved("posterior.rgpr")
@dataclass(frozen=True, eq=False)
class RGPRPosterior(Posterior):
    """``kernel_variance`` has one σ² for the input, and one for each layer of ``features``.

    A regressor's ``edges`` add to that beyond the training range.
    """

    base: Posterior
    features: SplineFeatures
    kernel_variance: np.ndarray
    edges: Edges | None = None

    @property
    def layer_names(self) -> tuple[str, ...]:
        return self.base.layer_names + self.features.layer_names

    @property
    def surprise_variance(self) -> float:
        return self.base.surprise_variance

    def memory_per_row(self, view: View) -> int:
        return self.base.memory_per_row(view) + self.network.memory_per_row

    def marginals(self, batch: Batch, view: View) -> Gaussian:
        of_input = self.features.of_input(batch.x)
        beyond = self.edges.variances(batch.x) if self.edges else None
        latent = self.base.marginals(batch, view)
        latent = latent.widened(self._added(self.features.of_batch(batch, of_input)))
        if beyond is not None:
            extra = Gaussian.independent(latent.mean, beyond, view)
            latent = replace(latent, covariance=latent.covariance + extra.covariance)
        batch.require_finite(latent.covariance)
        return latent

    def covariance(self, rows: Rows) -> Tensor:
        result = self.base.covariance(rows)
        layers = zip(*self.features.standardized(self.network, rows), strict=True)
        for batches, variance in zip(layers, self.kernel_variance.tolist(), strict=True):
            if variance:
                z = torch.cat(batches)
                result.add_(spline_kernel(z, z), alpha=variance)
        return result.add_(self.edges.covariance(rows)) if self.edges else result

    def deviations(self, rows: Rows, normals: Normals) -> Tensor:
        result = self.base.deviations(rows, normals)
        count, n_rows, k = result.shape
        added = self._draw_splines(rows, replace(normals, count=count * k))
        result.add_(added.view(n_rows, count, k).transpose(0, 1))
        return result.add_(self.edges.deviations(rows, normals)) if self.edges else result

    def _draw_splines(self, rows: Rows, normals: Normals) -> Tensor:
        """Return ``(n, normals.count)`` values of functions with the kernels' covariance."""
        result = self.features.means[0].new_zeros((len(rows), normals.count))
        sizes = enumerate(map(len, self.features.means))
        units = {i: size for i, size in sizes if size and self.kernel_variance[i]}
        if not units:
            return result
        batches = self.features.standardized(self.network, rows)
        largest = torch.stack([layers[i].abs().max() for layers in batches for i in units]).max()
        knots = knots_up_to(float(largest), rows.device)
        for part, some in normals.chunks(RandomSplines.memory_cost(knots, sum(units.values()))):
            splines, start = {i: RandomSplines(knots, size, some) for i, size in units.items()}, 0
            for layers in self.features.standardized(self.network, rows, _MEMORY_PER_UNIT):
                own = result[start : start + len(layers[0]), part]
                for i, spline in splines.items():
                    own.add_(spline(layers[i]), alpha=self.kernel_variance[i] ** 0.5)
                start += len(own)
        return result

    def held_out(self, context: FitContext, likelihood: LikelihoodModel) -> HeldOut:
        found = self.base.held_out(context, likelihood)
        added = self._added(self.features.variances(self.network, found.examples.rows))
        return replace(found, latent=found.latent.widened(added))

    def means(self, rows: Rows) -> Tensor:
        return self.base.means(rows)

    def _added(self, variances: Tensor) -> Tensor:
        return variances @ variances.new_tensor(self.kernel_variance)


def best_kernel_variance(
    model: Model,
    features: SplineFeatures,
    context: FitContext,
    outliers: Rows | None,
    *,
    auto: bool,
) -> np.ndarray:
    """Minimise the base ``model``'s held-out loss, plus a reward for doubt on any ``outliers``.

    Under ``auto`` there are none, and each task has a rule of its own.
    """
    base, likelihood = model.posterior, model.likelihood
    network, near = base.network, base.held_out(context, likelihood)
    examples, view, local = near.examples, near.latent.view, model.held_out_likelihood(near)
    terms = [
        LossTerm(
            near.latent,
            features.variances(network, examples.rows),
            examples.weights / examples.weights.sum(),
            lambda latent: local.loss(latent, examples.targets),
        )
    ]
    if outliers is not None:
        rows = outliers.take(np.random.default_rng(0).permutation(len(outliers))[:_MOST_OUTLIERS])
        plain = likelihood if likelihood.view == view else likelihood.without_sampling()
        far = plain.at(network, rows)
        terms.append(
            LossTerm(
                base.latent(rows, view),
                features.variances(network, rows),
                examples.weights.new_full((len(rows),), _OUTLIER_WEIGHT / len(rows)),
                lambda latent: far.outlier_loss(latent, context.training),
            )
        )
    unit = local.unit_variance(near.latent, examples.weights)
    if not auto:
        return tune_kernel_variance(terms, unit)
    if isinstance(local, Categorical):
        return for_classes(terms[0], replace(local, intercepts=None), examples, unit)
    return for_values(terms[0], unit)
