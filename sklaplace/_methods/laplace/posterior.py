"""A Gaussian over the weights, seen through the linearised network: Laplace, ICLA and SWAG."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor

from sklaplace._base.posterior import Posterior
from sklaplace._base.unseen_values import UnseenValueVariance
from sklaplace._data.moments import Moments
from sklaplace._data.rows import Rows
from sklaplace._data.splits import subsample
from sklaplace._likelihoods.base import Likelihood, LikelihoodModel, Scorer
from sklaplace._likelihoods.gaussian import Gaussian, Normals, View, directions
from sklaplace._likelihoods.held_out import HeldOut
from sklaplace._methods.laplace import joint
from sklaplace._methods.laplace.approximation import Approximation
from sklaplace._methods.laplace.curvature import Curvature
from sklaplace._methods.laplace.evidence import Hyperparameters
from sklaplace._methods.laplace.tuning import (
    NARROW_ANCHOR,
    VariancePath,
    least_plausible_prior,
    split_variance_path,
    tune,
    variance_path,
)
from sklaplace._methods.laplace.variances import (
    Forms,
    batch_covariance,
    head_forms,
    head_variances,
    jacobian_memory,
)
from sklaplace._network.recording import Batch
from sklaplace._saving.tags import saved
from sklaplace._training.context import FitContext
from sklaplace._training.fingerprint import digest

DIAGONAL_FISHER = Approximation("last_layer", "diag", "ef")
_MOST_SAMPLED_CLASSES = 32


def cache_key(method: object, likelihood: LikelihoodModel) -> str:
    """Return what identifies a method's curvature under a likelihood, given network and rows."""
    return digest([method, likelihood if likelihood.affects_curvature else None])


@saved("posterior.linearized")
@dataclass(frozen=True, eq=False)
class LinearizedPosterior(Posterior):
    """The weights are N(θ, (H + λI)⁻¹), so the outputs are N(f(x), J (H + λI)⁻¹ Jᵀ).

    Attributes
    ----------
    curvature, likelihood, key
        H, the likelihood that it was taken under, and their ``cache_key``.
    at
        λ, and the multiple of that likelihood's noise that is in use.
    outputs
        The moments of the network's outputs on the training rows, which size ``surprise``.
    """

    curvature: Curvature
    likelihood: LikelihoodModel
    key: str
    at: Hyperparameters = field(default=Hyperparameters(1.0), kw_only=True)
    surprise: UnseenValueVariance = field(default=UnseenValueVariance(), kw_only=True)
    outputs: Moments | None = field(default=None, kw_only=True)

    @property
    def surprise_variance(self) -> float:
        return self.surprise.variance

    def memory_per_row(self, view: View) -> int:
        if forms := self._forms(view):
            return self.network.memory_per_row + forms[0].memory_per_row
        return jacobian_memory(self.network, self.curvature.structure, 1, view)

    def marginals(self, batch: Batch, view: View) -> Gaussian:
        network, structure = self.network, self.curvature.structure
        scale = self.at.scale(self.curvature)
        if forms := self._forms(view):
            mean, covariance = head_variances(
                network, structure.layout.layers[0].name, forms, batch
            )
        else:
            prior = self.at.prior * scale
            mean, covariance = batch_covariance(network, structure, batch, prior, view)
        latent = Gaussian(mean, covariance if scale == 1 else scale * covariance, view)
        return self.surprise.widen(latent, batch)

    def covariance(self, rows: Rows) -> Tensor:
        structure, scale = self.curvature.structure, self.at.scale(self.curvature)
        return joint.between_rows(self.network, structure, rows, self.at.prior * scale).mul_(scale)

    def deviations(self, rows: Rows, normals: Normals) -> Tensor:
        structure, scale = self.curvature.structure, self.at.scale(self.curvature)
        unit = joint.deviations(self.network, structure, rows, self.at.prior * scale, normals)
        return unit.mul_(scale**0.5)

    def held_out(self, context: FitContext, likelihood: LikelihoodModel) -> HeldOut:
        held_out, path = self._variance_path(context)
        return replace(held_out, latent=path.latent(held_out.outputs, self.curvature, self.at))

    def tune(
        self, context: FitContext, local: Likelihood | None = None, **options: Any
    ) -> Hyperparameters:
        """Minimise the held-out loss, under the ``local`` likelihood of those rows or else its own.

        ``options`` are those of ``tuning.tune``.
        """

        def search() -> Hyperparameters:
            held_out, path = self._variance_path(context)
            held_out = replace(
                held_out, latent=path.latent(held_out.outputs, self.curvature, self.at)
            )
            own = local or self.likelihood.of_held_out(self.network, held_out)
            return tune(self.curvature, path, held_out, own, **options)

        rest = None if self.likelihood.affects_curvature else self.likelihood  # Else in the key.
        return context.memo(("tuned", self.key, rest, local, options), search)

    def retuned(self, context: FitContext, scorer: Scorer, anchor: float | None) -> Self:
        """Tune λ and the noise again, under a mixture.

        A mixture can absorb much of what the latent variance explains, so ordinary rows say less
        about λ, while unfamiliar ones depend on it as much. So λ is pulled harder towards its
        ``anchor``, but no lower than the Gaussian had put it.
        """
        pulls_to = 0.0
        if anchor is not None:
            least = least_plausible_prior(*self._variance_path(context), context.trained.link)
            anchor = max(anchor, least)
            pulls_to = self.at.prior if self.at.prior > anchor else 0.0
        options = {
            "fit_noise": True,
            "anchor": anchor,
            "width": NARROW_ANCHOR,
            "pulls_to": pulls_to,
        }
        at = self.tune(context, scorer(self.likelihood), **options)
        return replace(self.with_hyperparameters(at, context), outputs=self.outputs)

    def with_hyperparameters(self, at: Hyperparameters, context: FitContext) -> Self:
        """Set the hyperparameters, and size the variance for unseen values to match them."""
        plain, encoding = (
            replace(self, at=at, surprise=UnseenValueVariance()),
            context.trained.encoding,
        )
        if not encoding.raw:
            return plain
        training = context.training
        few = training.take(np.unique(np.linspace(0, len(training) - 1, 64).astype(int)))
        # A shift of all the logits is held by the prior alone, and most links ignore it.
        centered = training.classifier and self.likelihood.view != "marginal"
        view: View = "centered" if centered else "marginal"
        latent = context.memo(("typical", self.key, at, view), lambda: plain.latent(few.rows, view))
        means = latent.mean @ directions(view, latent.mean)
        outputs = Moments.of(means, few.weights * training.weights.sum() / few.weights.sum())
        outputs = outputs if self.outputs is None else self.outputs.joined(outputs)
        surprise = UnseenValueVariance.of(latent, few.weights, encoding.most_surprises, outputs)
        return replace(plain, surprise=surprise, outputs=outputs)

    def _variance_path(self, context: FitContext) -> tuple[HeldOut, VariancePath]:
        """Return the held-out rows, and their covariances under every prior."""
        held_out, model, k = context.held_out, self.likelihood, self.network.n_outputs
        if k > _MOST_SAMPLED_CLASSES:
            model = model.without_sampling()
        if model.view == "joint":
            held_out = held_out.take(subsample(len(held_out.examples), k * k, 1000))

        def compute() -> VariancePath:
            local = model.at(self.network, held_out.examples.rows)
            return self._compute_path(context, held_out, local, model.view)

        return held_out, context.memo(("path", self.key, model.view), compute)

    def _compute_path(
        self, context: FitContext, held_out: HeldOut, local: Likelihood, view: View
    ) -> VariancePath:
        return variance_path(self.network, self.curvature, held_out, local, view)

    def _forms(self, view: View) -> Forms | None:
        if view not in self._known_forms:
            prior = self.at.prior * self.at.scale(self.curvature)
            forms = head_forms(self.network, self.curvature.structure, prior, view)
            self._known_forms[view] = forms
        return self._known_forms[view]

    @cached_property
    def _known_forms(self) -> dict[View, Forms | None]:
        return {}


@saved("posterior.laplace")
@dataclass(frozen=True, eq=False)
class LaplacePosterior(LinearizedPosterior):
    """Its curvature is a sum over ``n_rows`` rows, to which more can be added.

    Attributes
    ----------
    fit_noise
        Whether the size of the noise is to be tuned again as rows are added.
    """

    approximation: Approximation
    n_rows: int
    fit_noise: bool

    def update(self, context: FitContext) -> "LaplacePosterior":
        n_rows = self.n_rows + len(context.training)
        curvature = self.approximation.extend(context, self.likelihood, self.curvature, n_rows)
        return replace(self, curvature=curvature, n_rows=n_rows)

    def _compute_path(
        self, context: FitContext, held_out: HeldOut, local: Likelihood, view: View
    ) -> VariancePath:
        training, holdout = context.training, context.training.holdout
        if holdout is None or held_out.source != "folds":
            return super()._compute_path(context, held_out, local, view)

        def curvature_of(split: int) -> Curvature:
            some = training.take(np.flatnonzero(holdout.trains[split]))
            return self.approximation.compute(replace(context, training=some), self.likelihood)

        examples = held_out.examples
        return split_variance_path(self.network, self.curvature, examples, curvature_of, view)


@saved("posterior.icla")
@dataclass(frozen=True, eq=False)
class IdentityPosterior(LinearizedPosterior):
    """ICLA's: H is zero. ``fisher`` stands in for it in the evidence, unless the identity does."""

    fisher: Curvature | None

    def update(self, context: FitContext) -> "IdentityPosterior":
        if self.fisher is None:
            return self
        return replace(self, fisher=DIAGONAL_FISHER.extend(context, self.likelihood, self.fisher))
