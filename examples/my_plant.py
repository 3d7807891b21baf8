"""A user-defined plant: a stirred tank reactor whose outflow is recycled after a delay.

    python -m rnn_track.train experiment=custom plant._target_=examples/my_plant.py:Reactor

Running this file does the same from Python.
"""

import torch


class Reactor(torch.nn.Module):
    """x = (conversion, temperature). The controller measures x and does not know the equation."""

    history = (0.1, 0.5)
    labels = ("conversion", "temperature")

    def __init__(self, heat: float = 8.0, recycle: float = 0.25, lag: float = 2.0) -> None:
        super().__init__()
        self.heat = heat
        self.recycle = recycle
        self.lag = lag

    def forward(self, t, x, past, u):
        conversion, temperature = x
        reaction = 0.072 * (1 - conversion) * torch.exp(temperature / (1 + temperature / 20))
        rates = torch.stack([reaction, self.heat * reaction - 0.3 * temperature])
        return rates - x + self.recycle * (past(self.lag) - x) + u


if __name__ == "__main__":
    from rnn_track.control import ClosedLoop, Feedforward, LeastSquares
    from rnn_track.networks import Bias, Model, Polynomial
    from rnn_track.systems import Sines

    reference = Sines(2, amplitude=[0.2, 1.0], offset=[0.5, 2.0])
    network = Model([Bias(2), Polynomial(2, degree=3, delay=[0.0, 2.0])], scale="auto")
    loop = ClosedLoop(Reactor(), reference, network, Feedforward(), LeastSquares())
    run = loop.simulate(torch.linspace(0, 40, 401, dtype=torch.float64))
    error = (run["plant"] - run["reference"]).norm(dim=-1)
    print(f"RMS error over the last 10 s: {error[300:].square().mean().sqrt():.1e}")
