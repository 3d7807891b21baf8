"""Compile a traced program to standalone machine code, without an integrator."""

import math

import numpy as np
import torch

from rnn_track.compiler.inputs import InputPacker
from rnn_track.compiler.ir import NUMPY_DTYPES, CodeBuilder
from rnn_track.compiler.jit import CompiledLibrary
from rnn_track.compiler.loops import LoopEmitter
from rnn_track.compiler.lower import GraphLowering
from rnn_track.compiler.tensors import StridedTensor


def call_without_memory_checker(library, name, arrays):
    return library[name](*(array.ctypes.data for array in arrays))


class StandaloneProgram:
    """A callable from float64 tensors to float64 tensors. A fault raises IndexError."""

    def __init__(self, program, width=64, accumulator_lanes=128):
        self.program = program
        code = self.code = CodeBuilder(width)
        argument_buffer = code.add_shared_buffer("arguments", "float")
        result_buffer = code.add_shared_buffer("results", "float")
        loops = LoopEmitter(code, accumulator_lanes)
        self._inputs = InputPacker(code)
        values = self._inputs.add_inputs(program.inputs, program.compute_inputs(program.constants))
        self._argument_offsets = []
        self._result_layouts = []
        for node in program.arguments:
            example = node.meta["val"]
            pointer = argument_buffer.allocate_elements(example.numel())
            self._argument_offsets.append(pointer.offset)
            values[node] = StridedTensor.from_pointer(pointer, tuple(example.shape))
        with code.define_function("run", exported=True):
            for tensor in GraphLowering(loops, values).lower_graph(program.graph):
                pointer = result_buffer.allocate_elements(math.prod(tensor.shape))
                loops.write_tensor(StridedTensor.from_pointer(pointer, tensor.shape), tensor)
                self._result_layouts.append((pointer.offset, tensor.shape))
            code.emit_return(loops.fault.value)
        self._library = CompiledLibrary(code)

    def __call__(self, *arguments, call=call_without_memory_checker):
        arrays = [np.zeros(b.size, NUMPY_DTYPES[b.kind]) for b in self.code.shared_buffers]
        packed = self._inputs.pack_inputs(self.program.compute_inputs(self.program.constants))
        arrays[-2:] = [vector.detach().numpy() for vector in packed]
        argument_vector, result_vector = map(torch.from_numpy, arrays[:2])
        for offset, argument in zip(self._argument_offsets, arguments, strict=True):
            argument_vector[offset : offset + argument.numel()] = argument.detach().reshape(-1)
        if call(self._library, "run", arrays):
            raise IndexError
        return [
            result_vector[offset : offset + math.prod(shape)].reshape(shape)
            for offset, shape in self._result_layouts
        ]
