"""The residual recurrent network of jax-sysid, trained as in its README, for benchmarks.identify.

It runs in the environment of jax-sysid, reads a job from a JSON file, and replaces the file with
the results.
"""

import json
import sys
import time
from pathlib import Path

import jax
import numpy as np
from jax_sysid.models import Model

jax.config.update("jax_enable_x64", True)

ORDER = 3
UNITS = 8
MAX_SAMPLES = 10_000  # of a record, to keep the run within minutes


@jax.jit
def compute_next_state(x, u, params):
    a, b, _, w1, w2, w3, b1, b2, *_ = params
    return a @ x + b @ u + w3 @ jax.nn.sigmoid(w1 @ x + w2 @ u + b1) + b2


@jax.jit
def compute_output(x, u, params):
    c = params[2]
    w4, w5, b3, b4 = params[-4:]
    return c @ x + w5 @ jax.nn.sigmoid(w4 @ x + b3) + b4


def make_initial_weights(m: int, p: int, seed: int) -> list[np.ndarray]:
    n = ORDER
    h = UNITS
    normal = np.random.default_rng(seed).normal
    linear = [0.5 * np.eye(n), normal(0, 0.1, (n, m)), normal(0, 0.1, (p, n))]
    hidden = [normal(0, 0.1, (h, n)), normal(0, 0.5, (h, m)), normal(0, 0.5, (n, h))]
    readout = [normal(0, 0.5, (h, n)), normal(0, 0.5, (p, h)), np.zeros(h), np.zeros(p)]
    return [*linear, *hidden, np.zeros(h), np.zeros(n), *readout]


def run_job(job: dict, seed: int) -> dict:
    train = [[np.array(v)[:MAX_SAMPLES] for v in record] for record in job["train"]]
    train_signals = [np.concatenate(values) for values in zip(*train, strict=True)]

    def scale_record(record: list) -> list[np.ndarray]:
        return [
            (np.array(v) - a.mean(0)) / a.std(0) for v, a in zip(record, train_signals, strict=True)
        ]

    inputs, outputs = map(list, zip(*map(scale_record, train), strict=True))
    start_time = time.process_time()
    model = Model(
        ORDER,
        outputs[0].shape[1],
        inputs[0].shape[1],
        state_fcn=compute_next_state,
        output_fcn=compute_output,
    )
    model.init(params=make_initial_weights(inputs[0].shape[1], outputs[0].shape[1], seed))
    model.loss(rho_x0=1e-4, rho_th=1e-4)
    model.optimization(adam_epochs=1000, lbfgs_epochs=1000, iprint=-1)
    model.fit(*((outputs, inputs) if len(outputs) > 1 else (outputs[0], inputs[0])))
    seconds = time.process_time() - start_time

    initial_states = model.x0 if len(outputs) > 1 else [model.x0]
    train_residuals = [
        model.predict(x0, u)[0] - y
        for x0, u, y in zip(initial_states, inputs, outputs, strict=True)
    ]
    test_rmse = []
    warmup = job["warmup"]
    for u, y in map(scale_record, job["test"]):
        x0 = model.learn_x0(u[:warmup], y[:warmup], verbosity=False)
        residual = np.array(model.predict(x0, u)[0] - y)[warmup:] * train_signals[1].std(0)
        test_rmse += np.sqrt(np.mean(residual**2, axis=0)).tolist()
    train_rmse = float(np.sqrt(np.mean(np.concatenate(train_residuals) ** 2)))
    return {"test": test_rmse, "scaled_training": train_rmse, "seconds": seconds}


if __name__ == "__main__":
    file = Path(sys.argv[1])
    job = json.loads(file.read_text())
    file.write_text(json.dumps([run_job(job, seed) for seed in range(job["seeds"])]))
