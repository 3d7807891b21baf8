"""Preparation of one run from a config: the loop, its offline fit and its simulation."""

import time
from pathlib import Path
from typing import Any

from rnn_track.config import FROZEN_LAW, TrainConfig
from rnn_track.config.commands import parse_config
from rnn_track.config.factory import instantiate_targets
from rnn_track.config.sweeps import is_ensemble
from rnn_track.control import ClosedLoop, Law
from rnn_track.control.sampled import SampledLoop
from rnn_track.errors import InputError, prefix_errors
from rnn_track.experiment.builder import build_loop
from rnn_track.report.run import Run
from rnn_track.training.checkpoints import CHECKPOINT_NAME, load_initial_state, load_network
from rnn_track.training.device import check_device
from rnn_track.training.offline import check_fit_options, fit_network, get_learned_lags
from rnn_track.training.online import Simulation
from rnn_track.training.recording import record
from rnn_track.training.samples import count_samples
from rnn_track.typing import Config
from rnn_track.validation import check_type


def prepare_run(config: Config | TrainConfig, directory: Path, freeze: bool = False) -> Run:
    """Return the run that `config` describes, with its network loaded or fitted.

    Args:
        config: The config of a single run. With `resume` set, the run continues from `directory`.
        directory: The run directory.
        freeze: Like trainer.freeze, disables learning of outer and inner weights during the run.
    """
    if is_ensemble(config.source if isinstance(config, TrainConfig) else config):
        raise InputError("ensemble.size, grids and distributions work only in train and tune")
    config = parse_config(TrainConfig, config)
    # These are checked before a fit spends its time.
    count_samples(config.duration, config.sample_time)
    config.check_sampling_has_dt()
    device = check_device(config.device).type
    freeze |= config.trainer.freeze
    if freeze:
        # The law is unused, but still validated.
        check_type("law", instantiate_targets(config.law, "law", {}), Law)
        config = parse_config(TrainConfig, config.source | {"law": FROZEN_LAW})

    loop = build_loop(config)
    is_resuming = config.resume is not None
    notes = {}
    if is_resuming and (directory / CHECKPOINT_NAME).exists():
        load_initial_state(loop, directory)
    else:
        if config.pretrained is not None:
            with prefix_errors("pretrained"):
                load_network(loop.network, config.pretrained)
        if config.trainer.is_offline:
            notes["offline"] = _fit_network_offline(loop, config, directory)
    if freeze:
        loop.tracker.inner_law = None
    return Run(
        _build_simulation(loop, config, device),
        directory,
        config.source,
        notes,
        figures=config.figures,
        save_weights=config.save_weights,
        checkpoint_every=config.checkpoint_every,
        resume=is_resuming,
    )


def _build_simulation(loop: ClosedLoop, config: TrainConfig, device: str) -> Simulation:
    if config.sampling.dt is None:
        return Simulation(
            loop, config.duration, config.sample_time, device, **config.solver_options
        )
    with prefix_errors("sampling", *config.sampling.list_keys()):
        sampled_loop = SampledLoop(loop, **dict(config.sampling))
    return Simulation(
        sampled_loop, config.duration, config.sample_time, **config.sampled_solver_options
    )


def _fit_network_offline(loop: ClosedLoop, config: TrainConfig, directory: Path) -> dict[str, Any]:
    """Record the plant, fit the loop's network in place, and return the metrics of the fit."""
    # Imported here, because Lightning takes a second to import.
    from rnn_track.training.trainer import check_trainer_options

    trainer = config.trainer
    check_trainer_options(trainer.lightning_options)
    with prefix_errors("trainer.fit", *trainer.fit.list_keys()):
        check_fit_options(**trainer.fit.get_options())

    start_time = time.perf_counter()
    with prefix_errors("trainer.data", *trainer.data.list_keys()):
        recording = record(loop, **trainer.data.get_options(), **config.solver_options)
    with prefix_errors("trainer.fit", *trainer.fit.list_keys()):
        result = fit_network(
            loop,
            recording,
            seed=config.seed,
            engine=config.engine,
            folder=directory,
            resume=config.resume is not None,
            trainer=trainer.lightning_options,
            **trainer.fit.get_options(),
        )
    return {
        **result._asdict(),
        "lags": get_learned_lags(loop.network),
        "data_seconds": recording.duration,
        "seconds": time.perf_counter() - start_time,
    }
