"""The stability analysis that a config of `certify` describes."""

import time
from pathlib import Path
from typing import Any

import torch

import rnn_track.stability as stability
from rnn_track.config import CertifyConfig
from rnn_track.config.factory import instantiate_targets
from rnn_track.errors import ArgumentError, InputError, prefix_errors
from rnn_track.report.certificate import make_bracket_metrics, make_claim_metrics
from rnn_track.report.files import write_metrics
from rnn_track.report.metrics import Metrics
from rnn_track.report.plots.pinning import draw_node_distances
from rnn_track.solve import ddeint
from rnn_track.stability.conversion import convert_model_description
from rnn_track.stability.search import compute_bracket_at_delay
from rnn_track.stability.solvers import check_solver
from rnn_track.systems import Graph
from rnn_track.training.checkpoints import read_checkpoint

CERTIFICATE_NAME = "certificate.npz"
_BOUND_NAMES = ("decay_rate", "disturbance_gain")
_PINNING_SAMPLE_COUNT = 1001


def run_certification(config: CertifyConfig, directory: Path) -> Metrics:
    """Search for or check a certificate, save it in `directory`, and return the metrics."""
    start_time = time.perf_counter()
    if config.check is not None:
        with prefix_errors("check"):
            results = _check_certificate(Path(config.check).expanduser())
    elif isinstance(network := _load_network(config), Graph):
        results = _certify_pinning(network, config, directory)
    else:
        results = _certify_delays(network, config, directory)
    metrics = {"certified_delay": None, "unstable_delay": None, **results}
    write_metrics(directory, metrics | {"seconds": time.perf_counter() - start_time})
    return metrics


def _load_network(config: CertifyConfig) -> Any:
    if config.checkpoint is None:
        return instantiate_targets(config.system, "system", {})
    with prefix_errors("checkpoint"):
        outline = read_checkpoint(config.checkpoint).get("outline")
    if not isinstance(outline, dict):
        raise InputError(f"{config.checkpoint} holds no learned network")
    return convert_model_description(outline)


def _check_certificate(path: Path) -> Metrics:
    certificate = stability.Certificate.load(path / CERTIFICATE_NAME if path.is_dir() else path)
    if not certificate.check() > 0:
        raise InputError(f"{path} proves nothing: its matrices do not satisfy the inequalities")
    return make_claim_metrics(certificate)


def _list_requested_bounds(config: CertifyConfig) -> list[str]:
    return [name for name in _BOUND_NAMES if getattr(config, name)]


def _certify_delays(network: Any, config: CertifyConfig, directory: Path) -> Metrics:
    with prefix_errors("system"):
        system = stability.as_system(network)
    delay = config.delay
    min_delay = delay.min or 0.0
    options: dict[str, Any] = {
        "order": config.order,
        "functional": config.functional,
        "tolerance": config.tolerance,
        "solver": check_solver("lmi_solver", config.lmi_solver),
        "rate": system.rate if delay.rate is None else delay.rate,
    }
    bound_names = _list_requested_bounds(config)
    if bound_names and system.delayed and delay.at is None and system.delay is None:
        raise ArgumentError(bound_names[0], "holds for one delay: set delay.at")

    if delay.at is None:
        bracket = stability.certify_delay(
            system, shortest=min_delay, longest=delay.max, simulate=config.simulate, **options
        )
    else:
        bracket = compute_bracket_at_delay(system, delay.at, min_delay, **options)
    metrics = make_bracket_metrics(system, bracket, min_delay, options["rate"])
    if bracket.certificate is not None:
        bracket.certificate.save(directory / CERTIFICATE_NAME)
    if bound_names and system.delayed:
        metrics["bounds_delay"] = system.delay if delay.at is None else delay.at
    for name in bound_names:
        bound = getattr(stability, name)(system, delay.at, **options)
        metrics |= {name: bound.certified, f"{name}_attained": bound.attained}
        if bound.certificate is not None:
            bound.certificate.save(directory / f"{name}.npz")
    return metrics


def _certify_pinning(graph: Graph, config: CertifyConfig, directory: Path) -> Metrics:
    delay_keys = [f"delay.{name}" for name, value in config.delay if value]
    for key in delay_keys + _list_requested_bounds(config):
        raise ArgumentError(key, "does not apply to a graph: V-stability is its only test")
    options = {name: value for name, value in config.pinning if name != "duration"}
    with prefix_errors("pinning", *options):
        pinning = stability.pin(graph, **options)
    metrics = {
        "certified": pinning.certified,
        "passivity_degrees": pinning.degrees,
        "degrees_estimated": pinning.estimated,
        "pinned_nodes": pinning.nodes,
        "gains": pinning.gains,
        "margin": pinning.margin,
    }
    if config.simulate:
        t = torch.linspace(0, config.pinning.duration, _PINNING_SAMPLE_COUNT, dtype=torch.float64)
        field = stability.Pinned(graph, pinning.gains, config.pinning.equilibrium)
        with torch.no_grad():
            states = ddeint(field, graph.history, t, atol=1e-13)
        distances = (states - field.equilibrium).norm(dim=-1)
        draw_node_distances(
            directory / "figures/pinning.png", t.numpy(), distances.numpy(), pinning.nodes
        )
        metrics["initial_distance"] = distances[0].norm().item()
        metrics["final_distance"] = distances[-1].norm().item()
    return metrics
