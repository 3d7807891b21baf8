"""Ensembles on a GPU: the generated program as CUDA source, with one member per thread.

Every buffer has a last axis of members, so that the threads' memory accesses are coalesced.
"""

import math
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from rnn_track.compiler.c_backend import generate_bitcast_helpers, generate_c
from rnn_track.compiler.ir import CodeBuilder
from rnn_track.errors import InputError, UnsupportedError
from rnn_track.solve.ensemble import MemberResults
from rnn_track.solve.equation import Equation
from rnn_track.solve.native.batches import MemberBatch
from rnn_track.solve.native.engine import NativeIntegration, adapt_budget
from rnn_track.solve.native.kernel import SolverKernel
from rnn_track.solve.native.masked_batch import MaskedBatch
from rnn_track.solve.native.workspace import IntegratorStatus
from rnn_track.solve.state import Vector

_THREADS_PER_BLOCK = 64
_MAX_LOCAL_ELEMENTS = 2048  # the driver reserves this local memory for every resident thread
_RING_GROWTH_FACTOR = 16  # the memory reserved for the ring buffer of an adaptive run
_C_TYPES = {"float": "double", "int": "long long"}
# NVRTC takes about 3 s for 5,000 lines and 20 s for 15,000, and the time grows quadratically.
_MAX_UNROLLED_SOURCE_LINES = 8000
MAX_SOURCE_LINES = 30_000


class CudaProgram(NamedTuple):
    """The source of the CUDA kernel `launch`, and the minimum size of each of its buffers."""

    source: str
    buffer_sizes: dict[str, int]


_PROGRAM_CACHE = WeakKeyDictionary[SolverKernel, CudaProgram]()


def import_cupy() -> Any:
    """Return the `cupy` module, or raise `InputError` if it or a usable GPU is missing."""
    try:
        import cupy

        cupy.cuda.runtime.memGetInfo()
    except ImportError as error:
        raise InputError('device=cuda needs CuPy: install the extra "rnn_track[cuda]"') from error
    except RuntimeError as error:
        raise InputError(f"device=cuda found no usable GPU: {error}") from error
    return cupy


def compute_batch_size(run: NativeIntegration, times: Vector) -> int:
    """Return the number of members like `run` that fit in half of the free GPU memory."""
    arrays = run.buffers.arrays
    member_bytes = sum(array.nbytes for array in arrays.values())
    member_bytes += 8 * len(times) * run.equation.output_layout.total_size
    if run.workspace.tableau.is_adaptive:
        member_bytes += _RING_GROWTH_FACTOR * arrays["ring"].nbytes
    return max(_get_free_bytes() // 2 // member_bytes, 1)


def solve_batch(batch: MemberBatch, times: Vector) -> Iterator[MemberResults]:
    """Yield the results of all members of `batch`."""
    return _CudaBatch(batch, range(len(batch.initial_states)), times).solve_members()


def generate_cuda_program(kernel: SolverKernel, equation: Equation) -> CudaProgram:
    """Return `kernel` as CUDA, or raise `UnsupportedError` if NVRTC would take minutes.

    Each SIMD instruction of the host's program becomes one statement per lane. That keeps a small
    system in registers, but a larger one is emitted again with scalar loops.
    """
    if kernel not in _PROGRAM_CACHE:
        code = kernel.code
        source = _generate_source(code)
        if source.count("\n") > _MAX_UNROLLED_SOURCE_LINES:
            code = kernel.emit_forward_program(equation, vector_width=1)
            source = _generate_source(code)
        if (line_count := source.count("\n")) > MAX_SOURCE_LINES:
            raise UnsupportedError(
                f"device=cuda would compile {line_count:,} lines of source, and the limit is "
                f"{MAX_SOURCE_LINES:,}. Use device=cpu, or fewer operations and state parts."
            )
        sizes = {buffer.name: buffer.size for buffer in code.shared_buffers}
        _PROGRAM_CACHE[kernel] = CudaProgram(source, sizes)
    return _PROGRAM_CACHE[kernel]


def _generate_source(code: CodeBuilder) -> str:
    """Return the source of the CUDA kernel `launch`.

    Each thread copies the small buffers to local arrays, whose addresses are constants.
    """
    buffers = code.shared_buffers
    local_buffers = [buffer for buffer in buffers if buffer.size]  # the others grow with the run
    if sum(buffer.size for buffer in local_buffers) > _MAX_LOCAL_ELEMENTS:
        local_buffers = []
    interleaved = []
    parameters = []
    arguments = []
    prologue = epilogue = ""
    for buffer in buffers:
        c_type = _C_TYPES[buffer.kind]
        parameters.append(f"{c_type} *{buffer.name}")
        if buffer in local_buffers:
            local_name = f"local_{buffer.name}"
            loop = f"for (int i = 0; i < {buffer.size}; i++)"
            element = f"{buffer.name}[i * members + member]"
            prologue += f"  {c_type} {local_name}[{buffer.size}];\n"
            prologue += f"  {loop} {local_name}[i] = {element};\n"
            epilogue += f"  {loop} {element} = {local_name}[i];\n"
            arguments.append(local_name)
        elif buffer.name == "times":
            arguments.append(buffer.name)
        else:
            interleaved.append(buffer.name)
            arguments.append(f"{buffer.name} + member")
    return f"""{generate_bitcast_helpers("static __device__")}
#ifndef INFINITY
#define INFINITY (1.0 / 0.0)
#define NAN (0.0 / 0.0)
#endif
{generate_c(code, interleaved=interleaved, cuda=True)}
extern "C" __global__ void launch(long long members, long long *status, {", ".join(parameters)}) {{
  const long long member = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (member >= members || status[member] >= 0) return;
{prologue}  status[member] = integrate(members, {", ".join(arguments)});
{epilogue}}}
"""


def _get_free_bytes() -> int:
    cupy = import_cupy()
    cupy.get_default_memory_pool().free_all_blocks()  # the pool holds earlier batches' memory
    return cupy.cuda.runtime.memGetInfo()[0]


class _CudaBatch(MaskedBatch):
    def __init__(self, batch: MemberBatch, indices: Sequence[int], times: Vector) -> None:
        self.xp = import_cupy()
        self._program = generate_cuda_program(batch.kernel, batch.equation)
        self._cuda_kernel = self.xp.RawKernel(self._program.source, "launch")
        self._iterations_per_slice = 1  # a step's duration depends on the GPU and the member count
        super().__init__(batch, indices, times)

    def _allocate_zeros(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        size, *member_axis = shape
        return self.xp.zeros((max(size, self._program.buffer_sizes[name]), *member_axis), dtype)

    def _copy_to_host(self, array: Any) -> NDArray[Any]:
        return self.xp.asnumpy(array)

    def _get_max_ring_bytes(self) -> int:
        return _get_free_bytes()

    def _launch_kernel(self, status: Any) -> None:
        """Run one time slice. A launch cannot be interrupted, by Ctrl-C or for the display."""
        budgets = self._get_scalars(self._workspace.iteration_budget)
        budgets[:] = budget = min(int(budgets[0]), self._iterations_per_slice)
        arguments = np.int64(len(status)), status, *self.arrays.values()
        block_count = math.ceil(len(status) / _THREADS_PER_BLOCK)
        start_time = perf_counter()
        self._cuda_kernel((block_count,), (_THREADS_PER_BLOCK,), arguments)
        has_paused = bool((status == int(IntegratorStatus.PAUSED)).any())  # waits for the kernel
        if has_paused and budget:
            self._iterations_per_slice = adapt_budget(budget, perf_counter() - start_time)
