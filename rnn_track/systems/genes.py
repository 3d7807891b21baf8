"""Gene regulatory networks, deterministic or as chemical Langevin equations."""

import torch
from torch import Tensor

from rnn_track.solve import Past
from rnn_track.systems.delays import Delay, convert_to_delay
from rnn_track.systems.plant import Input, Plant
from rnn_track.validation import make_buffer


class GeneNetwork(Plant):
    """Base class of gene networks: ẋ = production − loss + u, with x = (mRNAs, proteins).

    A subclass implements `compute_reaction_rates`. With a `volume` Ω, the network is the chemical
    Langevin equation dx = (production − loss + u) dt + √((production + loss)/Ω) dW, in Itô's sense.

    Args:
        volume: Ω, in molecules per unit of x. None gives the deterministic equation.
    """

    def __init__(self, volume: float | None) -> None:
        super().__init__()
        if volume is not None:
            self.volume = make_buffer("volume", volume, exclusive_minimum=0)
            self.diffusion = self._compute_diffusion

    def compute_reaction_rates(self, t: Tensor, x: Tensor, past: Past) -> tuple[Tensor, Tensor]:
        """Return the production rates and the loss rates, each in the shape of `x`."""
        raise NotImplementedError

    def forward(self, t: Tensor, x: Tensor, past: Past, u: Input = 0.0) -> Tensor:
        production, loss = self.compute_reaction_rates(t, x, past)
        return production - loss + u

    def _compute_diffusion(self, t: Tensor, x: Tensor, past: Past) -> Tensor:
        production, loss = self.compute_reaction_rates(t, x, past)
        # Noise can make a small concentration negative, where the reaction rate must be zero.
        return ((production.clamp(min=0) + loss.clamp(min=0)) / self.volume).sqrt()


class Hes1(GeneNetwork):
    """The Hes1 oscillator, with mRNA m, protein p and time in minutes.

        ṁ = 1/(1 + (p(t − τ)/threshold)^hill) − decay · m,    ṗ = m − decay · p

    Args:
        threshold: The protein concentration at which transcription is halved.
        hill: The Hill coefficient.
        decay: The degradation rate of mRNA and protein.
        delay: τ, as a number or a `Delay`.
        volume: See `GeneNetwork`.
    """

    history = (3.0, 100.0)
    labels = ("mRNA", "protein")

    def __init__(
        self,
        threshold: float = 100.0,
        hill: float = 5.0,
        decay: float = 0.03,
        delay: Delay | float = 18.5,
        volume: float | None = None,
    ) -> None:
        super().__init__(volume)
        self.threshold = make_buffer("threshold", threshold, exclusive_minimum=0)
        self.hill = make_buffer("hill", hill, exclusive_minimum=0)
        self.decay = make_buffer("decay", decay, minimum=0)
        self.delay = convert_to_delay(delay)

    def compute_reaction_rates(self, t: Tensor, x: Tensor, past: Past) -> tuple[Tensor, Tensor]:
        repressor = self.delay(t, x, past)[..., 1].clamp(min=0)
        transcription = 1 / (1 + (repressor / self.threshold) ** self.hill)
        return torch.stack([transcription, x[..., 0]], -1), self.decay * x


class Repressilator(GeneNetwork):
    """Three genes that repress each other in a ring, with mRNAs m and proteins p.

        ṁᵢ = α/(1 + pᵢ₋₁^hill) + leak − mᵢ,    ṗᵢ = β(mᵢ − pᵢ)

    Args:
        alpha: α, the unrepressed transcription rate.
        leak: The basal transcription rate.
        beta: β, the ratio of the protein and mRNA decay rates.
        hill: The Hill coefficient.
        volume: See `GeneNetwork`.
    """

    history = (10.0, 20.0, 60.0, 10.0, 20.0, 60.0)
    labels = ("mRNA 1", "mRNA 2", "mRNA 3", "protein 1", "protein 2", "protein 3")

    def __init__(
        self,
        alpha: float = 500.0,
        leak: float = 0.5,
        beta: float = 5.0,
        hill: float = 2.0,
        volume: float | None = None,
    ) -> None:
        super().__init__(volume)
        self.alpha = make_buffer("alpha", alpha, minimum=0)
        self.leak = make_buffer("leak", leak, minimum=0)
        self.beta = make_buffer("beta", beta, minimum=0)
        self.hill = make_buffer("hill", hill, exclusive_minimum=0)

    def compute_reaction_rates(self, t: Tensor, x: Tensor, past: Past) -> tuple[Tensor, Tensor]:
        mrna, protein = x.chunk(2, -1)
        repressor = torch.cat([protein[..., 2:], protein[..., :2]], -1).clamp(min=0)
        transcription = self.alpha / (1 + repressor**self.hill) + self.leak
        production = torch.cat([transcription, self.beta * mrna], -1)
        return production, torch.cat([mrna, self.beta * protein], -1)
