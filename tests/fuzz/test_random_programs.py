"""Compiled random programs match torch, and access no memory outside their buffers."""

import math
import re
from contextlib import suppress
from functools import partial

import pytest
import torch

from rnn_track.compiler.pullback import trace_pullback
from rnn_track.compiler.trace import trace_function

from ..compiler.standalone import StandaloneProgram
from .memory_checkers import call_with_guard_pages, call_with_sanitizers, pad_allocations
from .programs import RandomProgram, get_seeds
from .templates import INDEXING, NONSMOOTH, SMOOTH

TEMPLATES = SMOOTH + INDEXING + NONSMOOTH
STATEMENT_COUNT = 6
SEEDS_PER_CYCLE = math.ceil(len(TEMPLATES) / STATEMENT_COUNT)  # a cycle uses every template
SPECIAL_VALUES = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0], dtype=torch.float64)


def generate_program(seed):
    program = RandomProgram(seed)
    cycle, offset = divmod(seed, SEEDS_PER_CYCLE)
    templates = RandomProgram(cycle).random.sample(TEMPLATES, len(TEMPLATES))
    for template in templates[offset::SEEDS_PER_CYCLE]:
        program.add_statement(template)
    return program


def generate_input_cases(program, argument_names):
    """Yield the inputs as sampled, with ties, with NaN and infinity, and with invalid indices."""
    inputs = program.inputs
    choice = program.random.choice
    float_names = [name for name in argument_names if name not in program.index_bounds]
    yield inputs
    yield inputs | {name: (2 * inputs[name]).round() / 2 for name in float_names}
    if not re.search("linalg.(solve|inv|det)", str(program)):  # LAPACK confuses NaN and infinity
        special_inputs = {}
        for name in float_names:
            special = SPECIAL_VALUES[(inputs[name] * 1e6).long() % len(SPECIAL_VALUES)]
            is_kept = program.sample_normal(special.shape) < 1
            special_inputs[name] = inputs[name].where(is_kept, special)
        yield inputs | special_inputs
    for name, size in program.index_bounds.items():
        if name in argument_names and inputs[name].numel():
            indices = inputs[name].clone()
            out_of_range = [size, -size - 1, 2.0**32, -(2.0**61), 1e300, -math.inf]
            indices.view(-1)[choice(range(indices.numel()))] = choice(out_of_range)
            yield inputs | {name: indices}


def find_mismatches(actual, expected):
    scale = expected[expected.isfinite()].abs().sum() / max(expected.numel(), 1)
    return ~actual.isclose(expected, rtol=1e-9, atol=1e-11 * (1 + scale.item()), equal_nan=True)


def assert_matches_torch(program, actual, evaluate):
    """Skip elements whose torch result is sensitive to rounding, as at a tie or a cancellation."""

    def add_rounding_noise(value):
        relative_noise = program.sample_normal(value.shape) * 2e-15
        absolute_noise = program.sample_normal(value.shape) * 2e-15
        return value * (1 + relative_noise) + absolute_noise * (program.random.random() < 0.5)

    expected = evaluate()
    mismatches = [find_mismatches(a, b) for a, b in zip(actual, expected, strict=True)]
    for _ in range(30):
        if not any(mask.any() for mask in mismatches):
            return
        perturbed = evaluate(add_rounding_noise)
        mismatches = [
            mask & ~find_mismatches(a, b)
            for mask, a, b in zip(mismatches, perturbed, expected, strict=True)
        ]
    for index, (mask, a, b) in enumerate(zip(mismatches, actual, expected, strict=True)):
        assert not mask.any(), f"output {index}: got {a[mask][:4]}, expected {b[mask][:4]}"


def check_random_program(seed, monkeypatch, checker):
    """Compare the outputs and the gradients of one program with torch, under `checker`."""
    program = generate_program(seed)
    choice = program.random.choice
    output_names = program.output_names
    argument_names = [name for name in program.inputs if choice([True, True, True, False])]
    align_end = choice([True, False])
    options = {"width": choice([64, 64, 64, 1]), "accumulator_lanes": choice([128, 32])}
    if checker is call_with_sanitizers or choice([True, False]):
        pad_allocations(monkeypatch, align_end)
    call = partial(checker, align_end=align_end)
    has_empty = any(not value.numel() for value in (program.inputs | program.values).values())

    def compute_outputs(tensors, *perturb):
        values = program.evaluate_statements(tensors, *perturb)
        return [values[name] for name in output_names]

    def call_program(*arguments):
        return compute_outputs(program.inputs | dict(zip(argument_names, arguments, strict=True)))

    def compute_gradients(*perturb):
        leaves = {name: program.inputs[name].clone().requires_grad_() for name in argument_names}
        pairs = zip(compute_outputs(program.inputs | leaves, *perturb), cotangents, strict=True)
        loss = sum((output * cotangent).sum() for output, cotangent in pairs)
        return torch.autograd.grad(loss, [leaves[name] for name in target_names])

    print(program)
    arguments = [program.inputs[name] for name in argument_names]
    traced = trace_function(call_program, arguments)
    forward = StandaloneProgram(traced, **options)
    for tensors in generate_input_cases(program, argument_names):
        run_compiled_function = partial(
            forward, *(tensors[name] for name in argument_names), call=call
        )
        try:
            compute_outputs(tensors)
        except IndexError, RuntimeError:  # an invalid index, or an integer division by zero
            with suppress(IndexError) if has_empty else pytest.raises(IndexError):
                run_compiled_function()
        else:
            assert_matches_torch(
                program, run_compiled_function(), partial(compute_outputs, tensors)
            )

    if re.search("//|heaviside|hardsigmoid", str(program)):  # torch has no exact derivative
        return
    backward = trace_pullback(traced, traced.arguments)
    target_names = [argument_names[traced.arguments.index(node)] for node in backward.targets]
    if target_names:
        backward.program.constants[: len(traced.inputs)] = traced.compute_inputs(traced.constants)
        cotangents = [program.sample_normal(program.values[name].shape) for name in output_names]
        actual = StandaloneProgram(backward.program, **options)(*arguments, *cotangents, call=call)
        assert_matches_torch(program, actual, compute_gradients)


@pytest.mark.parametrize("seed", get_seeds(SEEDS_PER_CYCLE))
def test_machine_code_matches_torch_with_guard_pages(seed, monkeypatch):
    check_random_program(seed, monkeypatch, call_with_guard_pages)


@pytest.mark.parametrize("seed", get_seeds(2))
def test_c_matches_torch_with_sanitizers(seed, monkeypatch):
    check_random_program(seed, monkeypatch, call_with_sanitizers)
