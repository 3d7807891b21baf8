"""Random straight-line torch programs, kept as source text that a failing test prints."""

import math
import os
import random
import re
import warnings

import torch
from torch.nn import functional as F

from rnn_track.compiler.precision import DefaultFloat64

AXIS_SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33, 64, 65, 70, 130)
MAX_ELEMENTS = 2500
MAX_RANK = 4
MAX_ATTEMPTS = 60
SUBSCRIPTS = (":", "1:", ":-1", "::2", "1::3", "-2:", "0", "-1", "None", "2:1")
MODULES = {"torch": torch, "F": F, "math": math}


def get_seeds(count):
    """Return the first `count` seeds, or the range that FUZZ_SEEDS=1000:2000 selects."""
    return range(*map(int, os.environ.get("FUZZ_SEEDS", f"0:{count}").split(":")))


class RandomProgram:
    """A list of statements, to which `add_statement` appends.

    Attributes:
        inputs: The input tensors by name. New statements add to them.
        index_bounds: For each input that holds indices, the length of the indexed axis.
        values: The result of each statement, by name.
    """

    def __init__(self, seed, allow_empty=True):
        self.random = random.Random(seed)
        self.torch_random = torch.Generator().manual_seed(seed)
        self.lines = []
        self.inputs = {}
        self.index_bounds = {}
        self.values = {}
        self._axis_sizes = (*AXIS_SIZES, 0) if allow_empty else AXIS_SIZES

    def __str__(self):
        shapes = ", ".join(f"{name} {list(value.shape)}" for name, value in self.inputs.items())
        return "\n".join([f"# {shapes}", *self.lines])

    def evaluate_statements(self, tensors, perturb=lambda value: value):
        """Return the final namespace. `perturb` is applied to the result of each statement."""
        namespace = {**MODULES, **tensors}
        with DefaultFloat64():
            for line in self.lines:
                exec(line, namespace)
                name = line.split()[0]
                namespace[name] = perturb(namespace[name])
        return namespace

    @property
    def output_names(self):
        """The results that no other statement reads."""
        text = "\n".join(self.lines)
        names = [line.split()[0] for line in self.lines]
        return [name for name in names if len(re.findall(rf"(?m)^.*\b{name}\b", text)) == 1]

    def add_statement(self, template):
        """Append an instance of `template`, if valid operands are found in `MAX_ATTEMPTS`."""
        for attempt in range(MAX_ATTEMPTS):
            previous_inputs = set(self.inputs)
            name = f"v{len(self.lines)}"
            if attempt > 10 or not self.values:
                operand = self.add_input(self.sample_normal(self.sample_shape()))
            else:
                operand = self.random.choice([*self.values][-3:])
            try:
                text = eval(f'f"""{template}"""', self._sample_placeholders(operand, name))
                line = text if text.startswith(f"{name} =") else f"{name} = {text}"
                namespace = {**MODULES, **self.inputs, **self.values}
                with DefaultFloat64(), warnings.catch_warnings(action="ignore"):
                    exec(line, namespace)
                result = namespace[name]
            except IndexError, RuntimeError, ValueError, ZeroDivisionError:
                result = None
            if result is not None and result.numel() <= MAX_ELEMENTS and result.ndim <= MAX_RANK:
                if not result.is_floating_point():
                    line += f"; {name} = {name}.double()"
                self.lines.append(line)
                self.values[name] = result.double()
            used_names = previous_inputs | {*re.findall(r"\w+", "\n".join(self.lines))}
            self.inputs = {n: value for n, value in self.inputs.items() if n in used_names}
            self.index_bounds = {n: b for n, b in self.index_bounds.items() if n in self.inputs}
            if name in self.values:
                return

    def add_input(self, tensor):
        name = next(f"g{n}" for n in range(999) if f"g{n}" not in self.inputs)
        self.inputs[name] = tensor
        return name

    def sample_normal(self, shape):
        if math.prod(shape) > 4 * MAX_ELEMENTS:
            raise ValueError(f"shape {shape} has too many elements")
        return torch.randn(shape, dtype=torch.float64, generator=self.torch_random)

    def sample_shape(self):
        while True:
            rank = self.random.choice([0, 1, 1, 2, 2, 2, 2, 3, 3])
            shape = tuple(self.random.choices(self._axis_sizes, k=rank))
            if math.prod(shape) <= self.random.choice([64, 64, MAX_ELEMENTS]):
                return shape

    def _sample_operand(self, *shape):
        candidates = [name for name, value in self.values.items() if value.shape == shape]
        if candidates and self.random.random() < 0.7:
            return self.random.choice(candidates)
        return self.add_input(self.sample_normal(shape))

    def _sample_index(self, size, *shape, negative=False):
        if size and self.random.random() < 0.3:
            return f"({_format_integer_cast(self._sample_operand(*shape))} % {size})"
        indices = torch.randint(-size if negative else 0, size, shape, generator=self.torch_random)
        name = self.add_input(indices.double())
        self.index_bounds[name] = size
        return f"{name}.long()"

    def _sample_placeholders(self, operand, result_name):
        """Return the names that a template may use. `templates.py` describes them."""
        choice = self.random.choice
        shape = tuple({**self.inputs, **self.values}[operand].shape)
        rank = len(shape)
        axis = self.random.randrange(-rank, rank) if shape else 0
        length = shape[axis] if shape else 1
        broadcast_shape = [choice([size, size, 1]) for size in shape[choice([0, 0, 1]) :]]
        return {
            "a": operand,
            "s": shape,
            "d": axis,
            "n": length,
            "v": result_name,
            "b": self._sample_operand(*broadcast_shape),
            "c": choice([-2, -1, -0.5, 0, 0.5, 1, 1.5, 3]),
            "k": choice([1, 2, 3, 4]),
            "flag": choice([False, True]),
            "i": self.random.randint(-length, max(length - 1, 0)),
            "axes": self.random.sample(range(rank), self.random.randint(0, rank)) or None,
            "order": self.random.sample(range(rank), rank),
            "slices": ", ".join([*(choice(SUBSCRIPTS) for _ in shape), "..."]),
            "to_int": _format_integer_cast,
            "tensor": self._sample_operand,
            "index": self._sample_index,
            "shape": self.sample_shape,
            "size": lambda: choice(self._axis_sizes),
            "resize": lambda size: [size if i == axis % rank else m for i, m in enumerate(shape)],
            "choose": lambda *options: choice(options),
        }


def _format_integer_cast(name):
    """Clamp first, because torch leaves `.long()` undefined for NaN and out-of-range values."""
    return f"({name}.nan_to_num().clamp(-9, 9) * 4).long()"
