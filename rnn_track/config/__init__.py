"""The typed configuration: schemas, sweeps, overrides and the instantiation of `_target_`s."""

from rnn_track.config.commands import (
    CertifyConfig,
    CompareConfig,
    ExportConfig,
    IdentifyConfig,
    TuneConfig,
)
from rnn_track.config.migration import CONF
from rnn_track.config.train import FROZEN_LAW, LoopConfig, TrainConfig

__all__ = [
    "CONF",
    "FROZEN_LAW",
    "CertifyConfig",
    "CompareConfig",
    "ExportConfig",
    "IdentifyConfig",
    "LoopConfig",
    "TrainConfig",
    "TuneConfig",
]
