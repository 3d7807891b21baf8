"""Wide layers against two BLAS libraries, on one core: python -m benchmarks.dense.

ẋ = tanh(Wx + b) − x in float64, by Euler's method. Our time is that of a whole step, from the
difference between a long run and a short one. The peer's is that of the step's matrix products
alone: one for a solve, and three with the gradient, of which the last accumulates in place.
"""

from benchmarks.timing import SpeedupTable, measure_best_time, pin_to_one_core

pin_to_one_core()

import torch
from scipy.linalg.blas import dgemm, dgemv, dger
from torch import nn

from rnn_track import Solver

TARGET_RATIO = 0.8


class DenseField(nn.Module):
    def __init__(self, units):
        super().__init__()
        self.layer = nn.Linear(units, units, dtype=torch.float64)

    def forward(self, t, x, past):
        return self.layer(x).tanh() - x


def time_native_step(model, x, step_count, with_gradient):
    solver = Solver(model, method="euler", step_size=2.0**-10, engine="native")

    def run_solver(count):
        with torch.set_grad_enabled(with_gradient):
            end = solver(x, [0, count * 2.0**-10])[-1]
        return torch.autograd.grad(end.sum(), list(model.parameters())) if with_gradient else end

    short_seconds, long_seconds = (
        measure_best_time(lambda n=n: run_solver(n), 3) for n in (1, 1 + step_count)
    )
    return (long_seconds - short_seconds) / step_count


@torch.no_grad()
def time_torch_products(model, x, step_count, with_gradient):
    weight = model.layer.weight
    x = torch.atleast_2d(x)
    y = torch.empty_like(x)
    input_gradient = torch.empty_like(x)
    weight_gradient = torch.zeros_like(weight)

    def compute_products():
        for _ in range(step_count):
            torch.mm(x, weight.T, out=y)
            if with_gradient:
                torch.mm(y, weight, out=input_gradient)
                weight_gradient.addmm_(y.T, x)

    return measure_best_time(compute_products, 3) / step_count


def time_scipy_products(model, x, step_count, with_gradient):
    """SciPy's wheels bundle OpenBLAS, which takes matrices in column-major order."""
    weight = model.layer.weight.detach().numpy().T
    x = x.numpy().T
    product = dgemv if x.ndim == 1 else dgemm
    weight_gradient = 0 * weight
    transposed = {"trans": 1} if x.ndim == 1 else {"trans_a": 1}

    def compute_products():
        for _ in range(step_count):
            y = product(1.0, weight, x, **transposed)
            if with_gradient:
                product(1.0, weight, y)
                if x.ndim == 1:
                    dger(1.0, x, y, a=weight_gradient, overwrite_a=True)
                else:
                    dgemm(1.0, x, y, 1.0, weight_gradient, trans_b=1, overwrite_c=True)

    return measure_best_time(compute_products, 3) / step_count


def main():
    peers = {"torch.mm": time_torch_products, "SciPy's BLAS": time_scipy_products}
    table = SpeedupTable()
    for units in (256, 1024, 2048):
        for batch in ((), (8,), (64,)):
            torch.manual_seed(0)
            model = DenseField(units)
            x = torch.randn(*batch, units, dtype=torch.float64)
            step_count = max(5 * 10**8 // (units * (x.numel() + 8 * units)), 8)
            for with_gradient in (False, True):
                case = f"{units} units, batch {x.numel() // units}" + ", gradient" * with_gradient
                seconds = time_native_step(model, x, step_count, with_gradient)
                for name, time_peer in peers.items():
                    peer_seconds = time_peer(model, x, step_count, with_gradient)
                    table.add_row(case, name, peer_seconds, seconds, TARGET_RATIO)


if __name__ == "__main__":
    main()
