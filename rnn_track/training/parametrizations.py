"""Reparametrizations θ(z) that precondition an offline fit. The optimizers update `offset`, z."""

import torch
from torch import Tensor, nn

from rnn_track.systems.algebra import matvec


class RelativeParametrization(nn.Module):
    """θ = θ₀ + 0.1 · s · z, where s is the RMS of θ₀, or 1 if that is 0."""

    def __init__(self, initial_value: Tensor) -> None:
        super().__init__()
        self.start = nn.Buffer(initial_value.detach().double().clone())
        self.offset = nn.Parameter(torch.zeros_like(self.start))
        self.scale = 0.1 * (float(self.start.square().mean().sqrt()) or 1.0)

    def forward(self) -> Tensor:
        return self.start + self.scale * self.offset


class LogParametrization(RelativeParametrization):
    """τ = τ₀ exp(0.1 · z), which keeps a delay positive."""

    def forward(self) -> Tensor:
        return self.start * torch.exp(0.1 * self.offset)


class WhitenedParametrization(RelativeParametrization):
    """W = W₁ + diag(ρ) Z Σ^(−1/2), for the weights of a model that is linear in them.

    Features are correlated, so the curvature of the loss differs by a factor of millions between
    directions in W. With Σ the mean of φφᵀ, it is equal in every direction of Z that the data
    excite, and L-BFGS needs tens of iterations, not thousands.

    W₁ is `initial_value` plus the least-squares fit of φ to `residuals`, and ρ is the RMS of the
    remaining residual. From a more distant initial value, a segment leaves the range of the
    features and the loss is far from convex.

    Args:
        initial_value: W₀, shape (..., n, m).
        features: φ, shape (steps, segments, ..., m).
        residuals: The measured ẋ minus the model's, shape (steps, segments, ..., n).
        ridge: The regularization: `ridge` · tr Σ is added to each eigenvalue of Σ.
    """

    def __init__(
        self, initial_value: Tensor, features: Tensor, residuals: Tensor, ridge: float
    ) -> None:
        sample_count = features.shape[0] * features.shape[1]

        def compute_feature_correlation(signal: Tensor) -> Tensor:
            return torch.einsum("ab...i,ab...j->...ij", signal, features) / sample_count

        eigenvalues, eigenvectors = torch.linalg.eigh(compute_feature_correlation(features))
        regularization = ridge * eigenvalues.sum(-1, keepdim=True).clamp(min=1e-30)
        inverse_roots = (eigenvalues.clamp(min=0) + regularization).rsqrt()
        whitening = (eigenvectors * inverse_roots[..., None, :]) @ eigenvectors.mT
        correction = compute_feature_correlation(residuals) @ whitening @ whitening
        super().__init__(initial_value + correction)
        # Averaged over each segment, where the noise of adjacent finite differences cancels.
        remaining_residuals = residuals.mean(0) - matvec(correction, features.mean(0))
        self.basis = nn.Buffer(whitening)
        self.rates = nn.Buffer(remaining_residuals.square().mean(0).sqrt()[..., None])

    def forward(self) -> Tensor:
        return self.start + self.rates * (self.offset @ self.basis)
