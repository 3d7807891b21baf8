"""Compile the IR to machine code for the host processor, through the disk cache."""

import copy
import ctypes
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from rnn_track.compiler.cache import CacheEntry, compute_source_digest
from rnn_track.compiler.ir import CodeBuilder
from rnn_track.compiler.llvm_backend import generate_llvm


class Target(NamedTuple):
    """An operating system and a processor, in LLVM's names."""

    triple: str
    processor: str
    features: str

    @property
    def register_width(self) -> int:
        """The number of float64 lanes in one vector register."""
        return 8 if "+avx512f" in self.features else 4

    def generate_assembly(self, code: CodeBuilder) -> str:
        return generate_llvm(code, self.register_width, self.triple)

    def create_machine(self) -> llvm.TargetMachine:
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.processor, features=self.features, opt=2, jit=True
        )


class CompiledLibrary:
    """The exported functions of `code`, by name. Each takes the addresses of the shared buffers."""

    def __init__(self, code: CodeBuilder) -> None:
        self.code = code
        self._assembly = _detect_host().generate_assembly(code)
        self._bind_functions(load_machine_code(self._assembly), code, len(code.shared_buffers))

    def __getitem__(self, name: str) -> Callable[..., int]:
        return self._functions[name]

    def compile_variant(
        self,
        name: str,
        code: CodeBuilder,
        transform: Callable[[CodeBuilder], CodeBuilder],
        extra_buffer_count: int = 0,
    ) -> CompiledLibrary:
        """Return the library of `transform(code)`, which exports the same functions.

        The transformation can take longer than the compilation, so the cache key is made from
        the original program, and a hit skips both.

        Args:
            name: Identifies `transform` in the cache key.
            code: This library's program.
            transform: Returns the transformed program.
            extra_buffer_count: The number of shared buffers that `transform` appends.
        """
        variant = copy.copy(self)
        key = "\n".join([name, compute_source_digest(), self._assembly])
        engine = _load_or_compile_object_code(
            key, lambda: _detect_host().generate_assembly(transform(code))
        )
        variant._bind_functions(engine, code, len(code.shared_buffers) + extra_buffer_count)
        return variant

    def _bind_functions(
        self, engine: llvm.ExecutionEngine, code: CodeBuilder, buffer_count: int
    ) -> None:
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * buffer_count)
        self._engine = engine  # owns the machine code
        self._functions = {
            function.name: prototype(engine.get_function_address(function.name))
            for function in code.functions
            if function.exported
        }


def get_register_file_lanes() -> int:
    """Return the number of float64 lanes in all of the host's vector registers together."""
    return 256 if get_register_width() == 8 else 64


def get_register_width() -> int:
    """Return the number of float64 lanes in one vector register of the host."""
    return _detect_host().register_width


@lru_cache(maxsize=64)
def load_machine_code(assembly: str) -> llvm.ExecutionEngine:
    """Return an execution engine for the LLVM module `assembly`."""
    # The key is the whole program, so no edit to a user's function or to this package outdates it.
    return _load_or_compile_object_code(assembly, lambda: assembly)


@cache
def _detect_host() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def _load_or_compile_object_code(
    key: str, generate_assembly: Callable[[], str]
) -> llvm.ExecutionEngine:
    host = _detect_host()
    entry = CacheEntry(".o", llvmlite.__version__, *host, key)
    object_code = entry.read_content()
    if object_code is None:
        object_code = compile_llvm(generate_assembly(), host)
        entry.write_content(object_code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host.create_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    return engine


def compile_llvm(assembly: str, target: Target) -> bytes:
    """Return the optimized object file of the LLVM module `assembly`."""
    machine = target.create_machine()
    module = llvm.parse_assembly(assembly)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # The program is already vectorized, so these passes would only lengthen the compilation.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)
