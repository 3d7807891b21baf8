"""Two memory checkers. Each calls a generated function on copies of its buffers.

`call_with_guard_pages` runs the machine code itself, with each buffer next to inaccessible pages.
`call_with_sanitizers` runs the same program as C under AddressSanitizer and UBSan, which also check
its stack and its tables. After `pad_allocations`, both check each tensor within a buffer.
"""

import ctypes
import mmap
import re
import subprocess
import tempfile
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path

import numpy as np

from rnn_track.compiler.c_backend import generate_bitcast_helpers, generate_c
from rnn_track.compiler.ir import Buffer, Pointer
from rnn_track.compiler.llvm_backend import generate_llvm

PAGE_SIZE = mmap.PAGESIZE // 8  # all sizes here are in elements
GUARD_SIZE = 1024 * PAGE_SIZE
PROT_NONE = 0
_LIBC = ctypes.CDLL(None)


class SanitizerError(AssertionError):
    """The sanitized process failed. The message is its report."""


def pad_allocations(monkeypatch, align_end):
    """Put each tensor on separate pages, aligned to their start or end, with a page in between."""
    allocate_packed = Buffer.allocate_elements

    def allocate_with_padding(buffer, size):
        if buffer not in buffer.code.shared_buffers:
            return allocate_packed(buffer, size)
        start = _round_up_to_page(buffer.size) + PAGE_SIZE + (-size % PAGE_SIZE if align_end else 0)
        vars(buffer).setdefault("gaps", []).append((buffer.size, start))
        buffer.size = start + size
        return Pointer(buffer, start)

    def generate_llvm_without_sizes(*arguments):
        """With a known buffer size, LLVM may widen a load and discard the extra lanes."""
        return re.sub(r"dereferenceable\(\d+\)", "", generate_llvm(*arguments))

    monkeypatch.setattr(Buffer, "allocate_elements", allocate_with_padding)
    monkeypatch.setattr("rnn_track.compiler.jit.generate_llvm", generate_llvm_without_sizes)


def _round_up_to_page(size):
    return size + -size % PAGE_SIZE


def _iterate_gaps(code, arrays):
    """Yield each array's ranges between tensors, scaled by the number of members in its lanes."""
    for buffer, array in zip_longest(code.shared_buffers, arrays):
        gaps = np.array(getattr(buffer, "gaps", []), np.int64)
        yield gaps * (array.size // buffer.size) if len(gaps) else gaps


def call_with_guard_pages(library, name, arrays, align_end):
    """Call library[name](*arrays), with the start or the end of each array at a page boundary.

    An invalid access kills the process, and pytest's fault handler then reports the test.
    """
    size = GUARD_SIZE + sum(_round_up_to_page(array.size) + GUARD_SIZE for array in arrays)
    memory = np.frombuffer(mmap.mmap(-1, 8 * size, mmap.MAP_PRIVATE), np.int64)
    copies = []
    guard_ranges = [(0, GUARD_SIZE)]
    end = 0
    for array, gaps in zip(arrays, _iterate_gaps(library.code, arrays), strict=True):
        start = end + GUARD_SIZE + (-array.size % PAGE_SIZE if align_end else 0)
        end = _round_up_to_page(start + array.size)
        guard_ranges += [(end, end + GUARD_SIZE), *(start + gaps).tolist()]
        copies.append(memory[start : start + array.size].view(array.dtype).reshape(array.shape))
        copies[-1][...] = array

    def set_page_protection(low, high, protection):
        address = ctypes.c_void_p(memory.ctypes.data + 8 * low)
        length = ctypes.c_size_t(8 * max(high - low, 0))
        assert _LIBC.mprotect(address, length, protection) == 0

    for low, high in guard_ranges:
        set_page_protection(_round_up_to_page(low), high - high % PAGE_SIZE, PROT_NONE)
    status = library[name](*(copy.ctypes.data for copy in copies))
    set_page_protection(0, size, mmap.PROT_READ)
    for array, copy in zip(arrays, copies, strict=True):
        array[...] = copy
    return status


def call_with_sanitizers(library, name, arrays, align_end):
    """Make the same call in C, in a subprocess. Both ends are checked, whatever `align_end`."""
    code = library.code
    message = [np.int64(_list_exported_names(code).index(name))]
    for array, gaps in zip(arrays, _iterate_gaps(code, arrays), strict=True):
        message += [np.int64([array.size, len(gaps)]), array, gaps]
    process = subprocess.run(
        Path(_build_sanitized_executable(code).name, "run"),
        input=b"".join(part.tobytes() for part in message),
        capture_output=True,
        env={"ASAN_OPTIONS": "detect_leaks=0"},
        timeout=60,
    )
    if process.returncode:
        raise SanitizerError(process.stderr.decode()[:1500])
    offsets = np.cumsum([1, *(array.size for array in arrays[:-1])])
    status, *results = np.split(np.frombuffer(process.stdout, np.int64), offsets)
    for array, result in zip(arrays, results, strict=True):
        array[...] = result.view(array.dtype).reshape(array.shape)
    return int(status[0])


def _list_exported_names(code):
    return [function.name for function in code.functions if function.exported]


@lru_cache(maxsize=4)
def _build_sanitized_executable(code):
    """Return a temporary directory with the executable `run`."""
    count = len(code.shared_buffers)
    directory = tempfile.TemporaryDirectory()
    arguments = ", ".join(f"buffers[{index}]" for index in range(count))
    dispatch = "".join(
        f"function_index == {index} ? {name}({arguments}) : "
        for index, name in enumerate(_list_exported_names(code))
    )
    source = f"""
#include <math.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
{generate_bitcast_helpers("static")}{generate_c(code)}
static long long read_int(void) {{ long long n; return fread(&n, 8, 1, stdin) ? n : -1; }}
int main(void) {{
  void *buffers[{count}];
  long long sizes[{count}], function_index = read_int();
  for (int b = 0; b < {count}; b++) {{
    sizes[b] = read_int();
    long long gap_count = read_int(), *elements = buffers[b] = malloc(8 * sizes[b]);
    for (long long i = 0; i < sizes[b]; i++) elements[i] = read_int();
    while (gap_count--) {{
      long long low = read_int(), high = read_int();
      __asan_poison_memory_region(elements + low, 8 * (high - low));
    }}
  }}
  long long status = {dispatch}-1;
  fwrite(&status, 8, 1, stdout);
  for (int b = 0; b < {count}; b++) {{
    __asan_unpoison_memory_region(buffers[b], 8 * sizes[b]);
    fwrite(buffers[b], 8, sizes[b], stdout);
  }}
}}"""
    checks = "-fsanitize=address,bounds,shift-exponent,integer-divide-by-zero,float-cast-overflow"
    options = f"{checks},signed-integer-overflow -fno-sanitize-recover=all -x c - -o run -lm"
    subprocess.run(["cc", *options.split()], input=source.encode(), cwd=directory.name, check=True)
    return directory
