"""System identification: read a measured log, fit a model to it, and validate the model."""

from rnn_track.sysid.io.logs import read_log
from rnn_track.sysid.model import Model, load_model
from rnn_track.sysid.modular import ModularModel, fit_modular
from rnn_track.sysid.narx import fit_narx, fit_rbf
from rnn_track.sysid.records import Log, Record
from rnn_track.sysid.rnn.model import fit_linear, fit_rnn
from rnn_track.sysid.validation import Validation, predict, validate

__all__ = [
    "Log",
    "Model",
    "ModularModel",
    "Record",
    "Validation",
    "fit_linear",
    "fit_modular",
    "fit_narx",
    "fit_rbf",
    "fit_rnn",
    "load_model",
    "predict",
    "read_log",
    "validate",
]
