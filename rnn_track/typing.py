"""Type aliases and signature inspection shared by all packages."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]
type Config = Mapping[str, Any]
type TensorLike = Any  # a number, nested lists of numbers, an array or a tensor


def get_signature(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Return the signature of a user's callable, whose annotations may name undefined types."""
    return inspect.signature(
        function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
    )
