"""The outputs' variances under a posterior on the output layer alone, as a quadratic form."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

#: Single precision then errs by at most its rounding error times the root of this: about 0.1%.
_WORST_CONDITION = 1e8


@dataclass(frozen=True)
class HeadForm:
    """variances = (φ R + r)² M + c, where φ is what the layer receives and the square is by entry.

    ``rotation`` is R, and ``None`` stands for the identity. ``mixing`` is M; with one row, that row
    serves every entry. ``None`` stands for the sums of consecutive, equal groups of entries.
    """

    rotation: Tensor | None
    shift: Tensor | None
    mixing: Tensor | None
    constant: Tensor

    @classmethod
    def of(cls, rotation: Tensor | None, mixing: Tensor, has_bias: bool) -> "HeadForm":
        """Take R and M for inputs that have a 1 appended, if the layer has a bias."""
        zero = mixing.new_zeros(mixing.shape[1])
        if not has_bias:
            return cls(rotation, None, mixing, zero)
        if rotation is None:
            return cls(None, None, mixing[: max(len(mixing) - 1, 1)], mixing[-1])
        return cls(rotation[:-1].contiguous(), rotation[-1].clone(), mixing, zero)

    def narrowed(self, dtype: torch.dtype, least: float, greatest: float) -> "HeadForm":
        """Convert to float32, unless the network is float64 or the eigenvalues range too far."""
        in_range = least > 1e-15 and greatest < 1e15
        safe = in_range and (self.rotation is None or greatest < _WORST_CONDITION * least)
        if dtype == torch.float64 or not safe:
            return self
        return replace(self, **{k: v.float() for k, v in vars(self).items() if v is not None})

    @property
    def memory_per_row(self) -> int:
        """How many numbers it holds for each row of a batch."""
        return 0 if self.rotation is None else self.rotation.shape[1]

    def __call__(self, features: Tensor) -> Tensor:
        """Return the ``(n, K)`` variances, in the form's precision."""
        values = features.to(self.constant.dtype)
        if self.rotation is not None:
            values = torch.nn.functional.linear(values, self.rotation.T, self.shift)
        if self.mixing is None:
            groups = values.unflatten(1, (len(self.constant), -1))
            return torch.linalg.vector_norm(groups, dim=2).square_()
        if len(self.mixing) == 1:
            norms = torch.linalg.vector_norm(values, dim=1, keepdim=True).square_()
            return torch.addcmul(self.constant, norms, self.mixing)
        squares = values.square() if self.rotation is None else values.square_()
        return torch.addmm(self.constant, squares, self.mixing)
