"""The step interface of output-feedback controllers."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from rnn_track.control.sampled.compiled_system import (
    CompiledSystem,
    convert_signal,
    convert_time,
)
from rnn_track.control.sampled.discrete_system import DiscreteTimeSystem
from rnn_track.typing import Array


class OutputSystem(DiscreteTimeSystem):
    """A system with the inputs "measurement", shape (outputs,), and "reference", (k, outputs).

    Attributes:
        preview: The offsets from t at which the system reads the reference, shape (k,).
    """

    preview: Array


class OutputController(CompiledSystem):
    """Base class of controllers that measure only a plant's outputs."""

    system: OutputSystem

    @property
    def preview(self) -> Array:
        """The offsets from t at which the controller reads the reference, shape (k,)."""
        return self.system.preview

    def step(
        self, t: float, measurement: ArrayLike, reference: ArrayLike | Callable[[Array], ArrayLike]
    ) -> Array:
        """Compute the control input for one sample.

        Args:
            t: The time, which must increase from call to call.
            measurement: The plant's outputs, shape (outputs,). NaN marks a missing value.
            reference: A set point, its values at t + `preview` with shape (k, outputs), or a
                function of an array of times.

        Returns:
            The input to hold until the next call, shape (inputs,). `status` reports a missing
            measurement and a wrong call rate.
        """
        self.set_input("measurement", measurement)
        shape = self._ports["reference"].shape
        if callable(reference):
            reference = reference(convert_time(t) + self.preview)
        values = convert_signal("reference", reference)
        if values.shape == shape[1:] or values.shape == ():
            values = np.broadcast_to(values, shape)
        self.set_input("reference", values[:, None] if values.shape == shape[:1] else values)
        return self.run_step(t)
