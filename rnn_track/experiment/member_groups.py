"""The solver inputs of the members at one sweep point, and their reuse at other points."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rnn_track.config.sweeps import SweepPoint
from rnn_track.control.inputs import StateDict
from rnn_track.experiment.families import LoopFamily
from rnn_track.solve.settings import SolverSettings

_TENSOR_OVERHEAD_BYTES = 512


@dataclass
class MemberGroup:
    """Consecutive ensemble members that are copies of one closed loop.

    Attributes:
        first_index: The index of the first member in the ensemble.
        point: The swept values and the indices of the copies.
        family: The family whose solver runs the members.
        settings: The solver options.
        start_time: The time at which control begins.
        changed_tensors: The parameters and buffers that differ from those of the family's loop.
        histories: The history of each state, with a leading axis of copies.
    """

    first_index: int
    point: SweepPoint
    family: LoopFamily
    settings: SolverSettings
    start_time: float
    changed_tensors: Mapping[str, Tensor]
    histories: StateDict

    @property
    def nbytes(self) -> int:
        tensors = (*self.changed_tensors.values(), *self.histories.values())
        return sum(tensor.nbytes + _TENSOR_OVERHEAD_BYTES for tensor in tensors)

    def get_tensor(self, name: str) -> Tensor:
        return self.changed_tensors.get(name, self.family.trace.tensors[name])

    def is_equal_except_tensors(self, other: MemberGroup) -> bool:
        """Return whether the groups have the same family, solver options and histories."""
        ignored: dict[str, Any] = {"max_delay": 0.0}
        if not self.family.is_stochastic:
            ignored["seed"] = 0
        return (
            self.family is other.family
            and replace(self.settings, **ignored) == replace(other.settings, **ignored)
            and all(
                map(torch.equal, self.histories.values(), other.histories.values(), strict=False)
            )
        )

    def compute_difference_masks(self, other: MemberGroup) -> dict[str, Tensor]:
        """Return a mask of the unequal entries of each tensor that differs. One family only."""
        names = {*self.changed_tensors, *other.changed_tensors}
        masks = {name: self.get_tensor(name) != other.get_tensor(name) for name in names}
        return {name: mask for name, mask in masks.items() if mask.any()}


@dataclass(frozen=True)
class TensorBinding:
    """A setting, such as a gain, that the loop only copies into tensor entries.

    Building a loop takes far longer than solving a small one. With a binding, the loop that was
    built at `high` serves for every value from `low` to `high`.

    Attributes:
        low: The lowest value for which the binding holds.
        high: The highest.
        family: The family for which it holds.
        masks: The entries that receive the value, by tensor name.
    """

    low: float
    high: float
    family: LoopFamily
    masks: Mapping[str, Tensor]

    def bind_value(self, group: MemberGroup, value: float) -> MemberGroup:
        """Return a copy of `group` in which the setting has `value`."""
        tensors = {
            name: group.get_tensor(name).masked_fill(mask, value)
            for name, mask in self.masks.items()
        }
        return replace(group, changed_tensors={**group.changed_tensors, **tensors})

    def can_reproduce_group(
        self, expected: MemberGroup, template: MemberGroup, value: float
    ) -> bool:
        """Return whether binding `value` in `template` is equivalent to `expected`."""
        return (
            template.family is self.family
            and template.is_equal_except_tensors(expected)
            and template.start_time == expected.start_time
            and template.settings.max_delay >= expected.settings.max_delay
            and not self.bind_value(template, value).compute_difference_masks(expected)
        )


def infer_binding(
    values: Sequence[float], probes: Sequence[Sequence[MemberGroup]]
) -> TensorBinding | None:
    """Return the binding of one setting that reproduces all `probes`, or None.

    Args:
        values: Increasing values of the setting.
        probes: Each row has a group for each of `values`, with the other settings fixed.
    """
    low_group = probes[0][0]
    high_group = probes[0][-1]
    if not low_group.is_equal_except_tensors(high_group):
        return None
    masks = low_group.compute_difference_masks(high_group)
    # A user's class may transform the values between the probes differently.
    owners = (high_group.family.loop.get_submodule(name.rpartition(".")[0]) for name in masks)
    if not masks or not all(type(owner).__module__.startswith("rnn_track.") for owner in owners):
        return None
    binding = TensorBinding(values[0], values[-1], high_group.family, masks)
    for row in probes:
        for value, group in zip(values, row, strict=True):
            if not binding.can_reproduce_group(group, row[-1], value):
                return None
    return binding
