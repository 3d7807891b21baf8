"""Generated code links on Windows x64, Apple silicon and ARM Linux, whatever the host is.

The JIT resolves each undefined symbol among the libraries of the Python process, and a missing one
crashes it.
"""

import re
import struct

import llvmlite.binding as llvm
import pytest
import torch

from rnn_track import Ensemble, Solver
from rnn_track.compiler import jit
from rnn_track.compiler.ir import CodeBuilder
from rnn_track.compiler.jit import Target, compile_llvm
from rnn_track.control import Actuator, Direct, Gradient, Tracker
from rnn_track.control.sampled import SampledController
from rnn_track.networks import Linear, Model

# llvmlite appends "-elf" on Windows, because the JIT loads only ELF objects there.
WINDOWS = Target("x86_64-pc-windows-msvc-elf", "haswell", "")
TARGETS = {
    "windows": WINDOWS,
    "macos": Target("arm64-apple-darwin23.0.0", "apple-m1", ""),
    "linux": Target("aarch64-unknown-linux-gnu", "neoverse-n1", ""),
}
C99_FUNCTIONS = """
    memcpy memmove memset sqrt floor ceil trunc rint fmod pow exp exp2 expm1 ldexp log log1p log2
    log10 sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc hypot
"""
PLATFORM_SYMBOLS = {
    "windows": "__chkstk",  # ntdll. `_fltused` is only in the static C library, so it is absent
    "macos": "__sincos_stret __exp10 bzero memset_pattern16",  # libSystem
    "linux": "sincos exp10",  # glibc
}
LIBM_FUNCTIONS = "log log1p log2 log10 exp2 tan asin acos atan sinh cosh asinh acosh atanh erf erfc"


def read_undefined_symbols(object_code):
    """Return the C names of the undefined symbols of a 64-bit ELF or Mach-O object."""
    if object_code.startswith(b"\x7fELF"):
        sections = {
            s.name(): s.data() for s in llvm.ObjectFileRef.from_data(object_code).sections()
        }
        strings = sections[b".strtab"]
        symbols = struct.iter_unpack("<IxxH16x", sections[b".symtab"])
        offsets = [offset for offset, section in symbols if offset and not section]
    else:
        command_offset = 32
        while (command := struct.unpack_from("<6I", object_code, command_offset))[0] != 2:
            command_offset += command[1]
        _, _, table_offset, symbol_count, strings_offset, _ = command  # LC_SYMTAB
        strings = object_code[strings_offset:]
        symbols = struct.iter_unpack("<IxB10x", object_code[table_offset:][: 16 * symbol_count])
        offsets = [offset + 1 for offset, section in symbols if not section]  # skip the "_" prefix
    return {strings[offset : strings.index(0, offset)].decode() for offset in offsets}


def find_missing_symbols(object_code, platform):
    available = {*C99_FUNCTIONS.split(), *PLATFORM_SYMBOLS[platform].split()}
    return read_undefined_symbols(object_code) - available


def evaluate_libm_functions(t, x, past):
    """Call each libm function, and the patterns that LLVM rewrites to other functions."""
    terms = [getattr(torch, name)(t) for name in LIBM_FUNCTIONS.split()]
    terms += [t.sin() * t.cos(), 10**t, 2 ** t.long().double(), t**t, t % 0.3, t.atan2(t + 1)]
    terms += [t.hypot(t + 1), t.floor(), t.ceil(), t.trunc(), t.round(), t.sqrt(), t.float()]
    return sum(terms).nan_to_num(0, 0, 0) * 0 - x


def build_large_frame_program():
    """Return a program with a 1 MiB stack frame, and loops that LLVM replaces by library calls."""
    code = CodeBuilder(8)
    data = code.add_shared_buffer("data", "float").allocate_elements(2**17)
    indices = code.add_shared_buffer("indices", "int").allocate_elements(2)
    with code.define_function("run", exported=True):
        array = code.allocate_stack_array("float", 2**17)
        for index in code.emit_range(2**17):
            array[index] = 1.5
        array[indices[0]] = data[0]
        for index in code.emit_range(2**17):
            data[index] = 0.0
        data[1] = array[indices[1]]
    return code


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Return the IR of a solve with its adjoint, both SIMD variants, a sampled step and more."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    codes = [build_large_frame_program()]
    generate_llvm = jit.generate_llvm
    with pytest.MonkeyPatch.context() as patch:
        host = jit._detect_host()  # without AVX-512, it has the register width of the targets
        host = host._replace(features=host.features.replace("+avx512", "-avx512"))
        patch.setattr(jit, "_detect_host", lambda: host)
        patch.setenv("RNN_TRACK_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(
            jit,
            "generate_llvm",
            lambda code, *rest: codes.append(code) or generate_llvm(code, *rest),
        )
        history = torch.ones((), dtype=torch.float64, requires_grad=True)
        solver = Solver(lambda t, x, past: -past(1.0).tanh(), engine="native")
        solver(history, [0, 1])[-1].backward()
        ensemble = Ensemble(histories=True, threads=1)
        solver(torch.ones(16), [0, 1], ensemble=ensemble)
        solver = Solver(evaluate_libm_functions, method="euler", step_size=0.5, engine="native")
        solver(torch.ones(16), [0, 1], ensemble=ensemble)
        SampledController(Tracker(Model(Linear(1)), Direct(), Gradient(), Actuator((1,))), 0.01)
    return codes


@pytest.mark.parametrize("platform", TARGETS)
def test_kernels_reference_only_available_symbols(platform, programs):
    target = TARGETS[platform]
    modules = [target.generate_assembly(code) for code in programs]
    text = "\n".join(modules)
    exported = re.findall(r"define i64 @(\w+)", text)
    assert {"run", "backpropagate", "step"} <= set(exported)
    assert exported.count("integrate") == 6  # four scalar kernels and two SIMD variants
    # An exported function has the platform's C calling convention, which ctypes uses.
    assert set(re.findall(r"define (.*?) @", text)) == {"i64", "internal fastcc void"}
    assert not re.search(r"llvm\.(x86|aarch64)| asm ", text)

    objects = [compile_llvm(module, target) for module in modules]
    assert set().union(*(find_missing_symbols(code, platform) for code in objects)) == set()
    symbols = set().union(*map(read_undefined_symbols, objects))
    assert set(LIBM_FUNCTIONS.split()) <= symbols
    assert ("__chkstk" in symbols) == (platform == "windows")


@pytest.mark.usefixtures("programs")
def test_check_detects_stack_probe_attribute_of_another_platform():
    module = TARGETS["linux"].generate_assembly(build_large_frame_program())
    assert find_missing_symbols(compile_llvm(module, WINDOWS), "windows") == {"inline-asm"}
