"""Conversion of arguments and tensors to the float64 NumPy arrays that this package uses."""

from torch import Tensor

from rnn_track.stability.lmi import Array
from rnn_track.typing import TensorLike
from rnn_track.validation import check_tensor


def convert_to_array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def check_array(
    name: str, value: TensorLike, shape: tuple[int, ...] | None = None, **bounds: float
) -> Array:
    """Return the result of `check_tensor` as an array."""
    return convert_to_array(check_tensor(name, value, shape, **bounds))
