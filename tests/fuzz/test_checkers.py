"""Negative controls: each memory checker detects a fault injected into the compiler."""

import faulthandler
import os
import resource
import signal
from functools import partial

import pytest
import torch

from rnn_track import Solver
from rnn_track.compiler.loops import LoopEmitter
from rnn_track.compiler.tensors import VectorIndex
from rnn_track.compiler.trace import trace_function
from rnn_track.solve.native.ring import StepRingBuffer

from ..compiler.standalone import StandaloneProgram
from .memory_checkers import (
    SanitizerError,
    call_with_guard_pages,
    call_with_sanitizers,
    pad_allocations,
)
from .test_random_modules import install_memory_checker


def assert_fault_detected(checker, function, expected_report):
    if checker is call_with_sanitizers:
        with pytest.raises(SanitizerError, match=expected_report):
            function()
    elif child_pid := os.fork():
        _, status = os.waitpid(child_pid, 0)
        assert os.waitstatus_to_exitcode(status) == -signal.SIGSEGV
    else:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            function()
        finally:
            os._exit(0)


@pytest.mark.parametrize(
    ("checker", "index", "size", "expected_report"),
    [
        (call_with_guard_pages, 100, 100, None),
        (call_with_guard_pages, -1, 100, None),
        (call_with_sanitizers, 100, 100, "AddressSanitizer: use-after-poison"),
        (call_with_sanitizers, -1, 100, "AddressSanitizer: use-after-poison"),
        (call_with_sanitizers, 5, 5, "index 5 out of bounds"),  # a small tensor is on the stack
    ],
)
def test_checker_detects_off_by_one_read(checker, index, size, expected_report, monkeypatch):
    def skip_bounds_check(loops, index, size, allow_negative):
        return VectorIndex.from_value(index)

    monkeypatch.setattr(LoopEmitter, "check_index", skip_bounds_check)
    pad_allocations(monkeypatch, align_end=index > 0)
    call = partial(checker, align_end=index > 0)
    x = torch.arange(size).double()
    program = trace_function(lambda x, i: [(2 * x)[i.long()], (3 * x).flip(0)], [x, x[0]])
    compiled = StandaloneProgram(program)
    assert compiled(x, x[-1], call=call)[0] == 2 * (size - 1)
    assert_fault_detected(
        checker, lambda: compiled(x, torch.tensor(index), call=call), expected_report
    )


@pytest.mark.parametrize("checker", [call_with_guard_pages, call_with_sanitizers])
def test_checker_detects_ring_buffer_overflow(checker, monkeypatch):
    monkeypatch.setattr(
        StepRingBuffer, "get_slot", lambda ring, step: ring.slots + step * ring.stride
    )
    install_memory_checker(monkeypatch, lambda options: options[0], checker)
    options = {"method": "euler", "step_size": 0.1, "engine": "native"}
    run = Solver(lambda t, x, past: -past(1.0), **options).start(1.0, 0, 100)
    assert_fault_detected(checker, lambda: run.advance([100.0]), "heap-buffer-overflow")
