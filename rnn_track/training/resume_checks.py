"""Checks that a resumed run has the config and the equations of the saved run."""

import functools
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnn_track.config.migration import VERSION_KEY, migrate_config
from rnn_track.control import ClosedLoop
from rnn_track.control.sampled.model_in_the_loop import TrialField
from rnn_track.errors import ArgumentError, InputError
from rnn_track.mappings import flatten_mapping
from rnn_track.runtime import seed_global_generators
from rnn_track.systems.past import ConstantStatePast
from rnn_track.systems.plant import enter_solver_context
from rnn_track.typing import Config

MUTABLE_KEYS = ("resume", "duration", "figures", "checkpoint_every", "solver.max_steps")
PROBE_TIME = 0.037  # an arbitrary offset from t = 0 and from each event, for fingerprints
_MAX_LISTED_CHANGES = 3

type Fingerprint = dict[str, np.ndarray]
"""Values of a loop's equations at a few fixed points, by the name of the equation."""


def check_argument_unchanged(name: str, saved: Any, current: Any) -> None:
    """Raise `ArgumentError` if the argument `name` differs from its saved value."""
    if saved != current:
        raise ArgumentError(name, f"was {saved}, and is now {current}")


def check_config_unchanged(
    saved: Config, current: Config, priority_keys: Collection[str] = ()
) -> None:
    """Raise `InputError` if two configs differ in a key outside `MUTABLE_KEYS`.

    Args:
        saved: The saved run's config. A missing key equals None.
        current: The config of the resumed run.
        priority_keys: Dotted keys. The message lists the changes at or under them first.
    """
    saved_leaves = flatten_mapping(migrate_config(saved))
    current_leaves = flatten_mapping(migrate_config(current))
    changed_keys = [
        key
        for key in current_leaves | saved_leaves
        if key not in (*MUTABLE_KEYS, VERSION_KEY)
        and saved_leaves.get(key) != current_leaves.get(key)
    ]
    if not changed_keys:
        return
    prefixes = tuple(f"{key}." for key in priority_keys)
    changed_keys.sort(key=lambda key: not f"{key}.".startswith(prefixes))
    changes = [
        f"{key} was {reprlib.repr(saved_leaves.get(key))}, "
        f"and is now {reprlib.repr(current_leaves.get(key))}"
        for key in changed_keys[:_MAX_LISTED_CHANGES]
    ]
    if len(changed_keys) > _MAX_LISTED_CHANGES:
        changes.append(f"and {len(changed_keys) - _MAX_LISTED_CHANGES} more keys differ")
    advice = "Pass resume alone, or add it to the run's original command"
    if saved_leaves.get(VERSION_KEY) != current_leaves.get(VERSION_KEY):
        advice += f", with {VERSION_KEY}={saved_leaves.get(VERSION_KEY)}"
    raise InputError(f"Resuming requires the saved config, but {'; '.join(changes)}. {advice}.")


def compute_loop_fingerprint(loop: ClosedLoop, initial_state: Mapping[str, Tensor]) -> Fingerprint:
    """Return a weighted 1-norm of each rate near `initial_state`, before and after each event."""
    state = {}
    for name, value in initial_state.items():
        perturbation = make_perturbation(value)
        state[name] = (1 + 0.1 * perturbation) * value + 0.01 * perturbation.abs()
    past: Any = functools.partial(ConstantStatePast, state)
    norms: dict[str, list[float]] = {}
    for event_time in (0.0, *loop.event_times.values()):
        # The vector field need not be defined at the perturbed state.
        with suppress(Exception), seed_global_generators(), enter_solver_context():
            t = torch.tensor(event_time + PROBE_TIME, dtype=torch.float64)
            rates = dict(loop(t, state, past))
            if diffusion := getattr(loop, "diffusion", None):
                rates |= {f"noise of {name}": x for name, x in diffusion(t, state, past).items()}
            for name, rate in rates.items():
                weights = 2 + make_perturbation(rate)
                norms.setdefault(name, []).append(float((weights * rate.abs()).sum()))
    return {name: np.array(values) for name, values in norms.items()}


def compute_trial_fingerprint(field: TrialField) -> Fingerprint:
    """Return the plant's rate, output and dead time near its equilibrium, and the reference."""
    model = field.model
    with enter_solver_context():
        x = model.equilibrium + 0.01 * make_perturbation(model.equilibrium)
        u = model.idle_input + 0.1 * model.input_half_range
        values = model.compute_rate(x, u), model.compute_output(x, u), model.dead_time
        reference = field.reference(x.new_tensor([PROBE_TIME]))
    return {
        "plant": np.concatenate([value.numpy().ravel() for value in values]),
        "reference": reference.numpy().ravel(),
    }


def make_perturbation(template: Tensor) -> Tensor:
    """Return sin 1, sin 2, ... in the shape of `template`: deterministic and all distinct."""
    indices = torch.arange(1, template.numel() + 1, dtype=torch.float64)
    return indices.sin().reshape(template.shape)


def check_fingerprint(saved: Fingerprint, current: Fingerprint) -> None:
    """Raise `InputError` if an equation differs. A config does not show edits to code or data."""
    for name in current | saved:
        if (
            name not in saved
            or name not in current
            or saved[name].shape != current[name].shape
            or not np.allclose(saved[name], current[name], rtol=1e-6, atol=1e-12, equal_nan=True)
        ):
            raise InputError(
                f"the equation for {name} differs from the saved run's: its code, a parameter or "
                "a file that it reads has changed"
            )
