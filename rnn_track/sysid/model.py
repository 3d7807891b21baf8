"""The base class of identified models: scaling, simulation, saving and loading."""

import io
import json
import reprlib
from os import PathLike
from typing import IO, Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from rnn_track.errors import ArgumentError, InputError
from rnn_track.serialization import MODEL_FORMAT
from rnn_track.sysid.records import Log, Record, check_names, check_sample_time, convert_to_columns
from rnn_track.typing import Array
from rnn_track.validation import check_integer, check_path

MAX_BYTES = 500_000_000  # of a saved model, uncompressed
MAX_FORECAST_STEPS = 10_000_000
MODEL_CLASSES: dict[str, type[Model]] = {}  # by `kind`


class Model(nn.Module):
    """A map from the inputs and the first few outputs to all later outputs, in the log's units.

    A subclass sets `kind`, passes its other constructor arguments on as `settings`, and implements
    `free_run` for scaled signals. It inherits saving, loading and validation.

    Args:
        dt: The sample time.
        inputs: The names of the m inputs.
        outputs: The names of the p outputs.
        settings: The subclass's other constructor arguments, as JSON-compatible values.

    Attributes:
        kind: The name under which a saved file refers to the subclass.
        summary: JSON-compatible facts about the fit, such as the selected order.
    """

    kind: ClassVar[str]
    u_mean: Tensor
    u_scale: Tensor
    y_mean: Tensor
    y_scale: Tensor

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            MODEL_CLASSES[cls.kind] = cls

    def __init__(self, dt: float, inputs: list[str], outputs: list[str], **settings: Any):
        super().__init__()
        check_sample_time(dt)
        check_names("inputs", inputs)
        check_names("outputs", outputs)
        self.dt = dt
        self.inputs = inputs
        self.outputs = outputs
        self.settings = settings
        self.summary: dict[str, Any] = {}
        for name, size in (("u", len(inputs)), ("y", len(outputs))):
            self.register_buffer(f"{name}_mean", torch.zeros(size, dtype=torch.float64))
            self.register_buffer(f"{name}_scale", torch.ones(size, dtype=torch.float64))

    def free_run(self, u: Array, y_start: Array) -> Array:
        """Simulate the model in scaled signals. A subclass implements this.

        Args:
            u: Scaled inputs, shape (samples, m).
            y_start: The first scaled outputs, shape (warm-up samples, p). NaN is a missing value.

        Returns:
            Scaled outputs, shape (samples, p), with NaN from the sample at which they diverge.
        """
        raise NotImplementedError

    @property
    def dead_time(self) -> Array:
        """The dead time of each input in the log's unit of time, shape (m,)."""
        return np.zeros(len(self.inputs))

    @property
    def memory(self) -> int:
        """The number of input samples before a run that reach its outputs through a delay."""
        return 0

    def poles(self) -> np.ndarray | None:
        """Return the continuous-time poles of a linear model, or None for any other model."""
        return None

    @property
    def parameter_count(self) -> int:
        """The number of scalar parameters."""
        return sum(parameter.numel() for parameter in self.parameters())

    def forward(self, u: ArrayLike, y_start: ArrayLike) -> Tensor:
        """Return the result of `simulate` as a tensor without gradients."""
        return torch.from_numpy(self.simulate(u, y_start))

    def simulate(self, u: ArrayLike, y_start: ArrayLike, earlier: ArrayLike | None = None) -> Array:
        """Simulate the model in the log's units.

        Args:
            u: Inputs, shape (samples, m).
            y_start: The first outputs, shape (warm-up samples, p), which set the initial state.
            earlier: The inputs before u[0], shape (earlier samples, m). By default they equal u[0].

        Returns:
            Outputs, shape (samples, p).
        """
        u = convert_to_columns("u", u)
        y = convert_to_columns("y_start", y_start)
        earlier = u[:0] if earlier is None else convert_to_columns("earlier", earlier, self.memory)
        for name, values, signal_names in (
            ("u", u, self.inputs),
            ("y_start", y, self.outputs),
            ("earlier", earlier, self.inputs),
        ):
            if values.shape[1] != len(signal_names):
                raise ArgumentError(
                    name, f"must have one column for each of {signal_names}, got {values.shape[1]}"
                )
        if not 0 < len(y) <= len(u):
            raise ArgumentError(
                "y_start", f"must have 1 to len(u) = {len(u)} samples, got {len(y)}"
            )
        for name, values in ("u", u), ("earlier", earlier):
            if not np.isfinite(values).all():
                raise ArgumentError(name, "must be finite")
        if np.isinf(y).any():
            raise ArgumentError("y_start", "must be finite or NaN (missing)")
        y_padding = np.full((len(earlier), y.shape[1]), np.nan)
        padded = Record(np.concatenate([earlier, u]), np.concatenate([y_padding, y]))
        scaled = self.scale_record(padded)
        with torch.no_grad(), np.errstate(all="ignore"):
            y_scaled = self.free_run(scaled.u, scaled.y)[len(earlier) :]
            return y_scaled * self.y_scale.numpy() + self.y_mean.numpy()

    def forecast(self, y_start: ArrayLike, steps: int) -> Array:
        """Continue a time series, with a model that has no inputs.

        Args:
            y_start: The latest values, shape (samples, p).
            steps: The number of samples to forecast.

        Returns:
            The values that follow `y_start`, shape (steps, p).
        """
        check_integer("steps", steps, minimum=0, maximum=MAX_FORECAST_STEPS)
        if self.inputs:
            raise InputError(
                f"forecast is for a series, and the model has the inputs {self.inputs}. "
                "Call simulate."
            )
        warmup = len(convert_to_columns("y_start", y_start))
        return self.simulate(np.zeros((warmup + steps, 0)), y_start)[warmup:]

    def fit_scaling(self, log: Log) -> list[Record]:
        """Set the scaling to the means and standard deviations of `log`, and return it scaled."""
        for values, mean, scale in (
            (log.u, self.u_mean, self.u_scale),
            (log.y, self.y_mean, self.y_scale),
        ):
            maximum = np.nanmax(values, axis=0)
            varies = maximum > np.nanmin(values, axis=0)
            mean.numpy()[:] = np.where(varies, np.nanmean(values, axis=0), maximum)
            scale.numpy()[:] = np.where(varies, np.nanstd(values, axis=0), 1.0)
        return [self.scale_record(record) for record in log.records]

    def scale_record(self, record: Record) -> Record:
        """Return the signals of `record` in the model's scaled units."""
        u = (record.u - self.u_mean.numpy()) / self.u_scale.numpy()
        y = (record.y - self.y_mean.numpy()) / self.y_scale.numpy()
        return Record(u, y)

    def save(self, file: str | PathLike[str] | IO[bytes]) -> None:
        """Write the model for `load_model`.

        Args:
            file: A path, which is replaced atomically, or an open binary file.
        """
        if isinstance(file, str | PathLike):
            file = check_path("file", file)
            if file.is_dir():
                raise ArgumentError("file", f"must not be a directory, got {file}")
        elif isinstance(file, io.TextIOBase) or not hasattr(file, "write"):
            raise ArgumentError(
                "file", f"must be a path or a binary file, got {reprlib.repr(file)}"
            )
        signals = {"dt": self.dt, "inputs": self.inputs, "outputs": self.outputs}
        content = {
            "kind": self.kind,
            "settings": _convert_numpy_to_builtin(signals | self.settings),
            "summary": _convert_numpy_to_builtin(self.summary),
            "state": dict(self.state_dict()),
        }
        MODEL_FORMAT.save_torch(file, content)


def load_model(path: str | PathLike[str]) -> Model:
    """Load a model without executing any code from the file.

    Args:
        path: A file written by `Model.save`.

    Returns:
        An instance of the subclass of `Model` whose `kind` the file names.
    """
    path = check_path("path", path)
    if not path.is_file():
        raise InputError(f"There is no file {path}")
    content = MODEL_FORMAT.load_torch(path, MAX_BYTES)
    try:
        if content["kind"] in MODEL_CLASSES:
            return _restore_model(content)
    except Exception as error:  # also the InputError of a constructor, for impossible settings
        raise MODEL_FORMAT.make_corruption_error(path) from error
    kind = reprlib.repr(content["kind"])
    raise InputError(f"{path} contains a model of the unknown kind {kind}. Import its class first.")


def _convert_numpy_to_builtin(value: Any) -> Any:
    """Convert NumPy values, which a safe load rejects. Unlike `convert_to_json`, keep infinity."""
    return json.loads(json.dumps(value, default=lambda item: item.tolist()))


def _restore_model(content: dict[str, Any]) -> Model:
    """Construct the model of a saved file, without allocating more than its tensors justify."""
    state = content["state"]
    max_size = max(size for tensor in state.values() for size in (*tensor.shape, 1024))

    def parse_size(text: str) -> int:
        if abs(int(text)) > max_size:
            raise ValueError(f"the size {text} exceeds every dimension of the stored tensors")
        return int(text)

    settings = content["settings"] | {"dt": float(content["settings"]["dt"])}
    settings = json.loads(json.dumps(settings), parse_int=parse_size)
    model = MODEL_CLASSES[content["kind"]](**settings)
    model.load_state_dict(state)
    has_positive_scales = bool((model.u_scale > 0).all() and (model.y_scale > 0).all())
    if not has_positive_scales or any(tensor.isnan().any() for tensor in state.values()):
        raise ValueError("a weight is NaN, or a scale is not positive")
    model.summary = dict(content["summary"])
    return model
