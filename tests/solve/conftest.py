"""Fixtures for the solver's tests."""

import ctypes
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from rnn_track import InputError
from rnn_track.solve.native import ensemble_gpu


@pytest.fixture(params=["native", "torchdiffeq"])
def engine(request):
    return request.param


@pytest.fixture
def emulated_gpu(tmp_path, monkeypatch):
    """Replace CuPy with NumPy, and compile the CUDA source for the CPU."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")

    def compile_kernel(source, name):
        parameters = re.search(rf"void {name}\((.*?)\)", source)[1]
        names = ", ".join(re.findall(r"(\w+)(?:,|$)", parameters))
        path = tmp_path / f"kernel{len(list(tmp_path.iterdir()))}.cpp"
        path.write_text(f"""#include <math.h>
            #define __device__
            #define __global__
            #define __noinline__
            static struct {{ int x; }} blockIdx, blockDim, threadIdx;
            {source}
            extern "C" void grid(int blocks, int threads, {parameters}) {{
              for (blockDim.x = threads, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
                for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {name}({names});
            }}""")
        subprocess.run(["c++", "-shared", "-fPIC", path, "-o", f"{path}.so"], check=True)

        def launch_kernel(blocks, threads, arguments):
            size, *arrays = arguments
            assert all(array.flags.c_contiguous for array in arrays)
            pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
            ctypes.CDLL(f"{path}.so").grid(*blocks, *threads, ctypes.c_longlong(size), *pointers)

        return launch_kernel

    memory = SimpleNamespace(runtime=SimpleNamespace(memGetInfo=lambda: (2**30, 2**30)))
    attributes = {name: getattr(np, name) for name in ("asarray", "zeros", "full")}
    attributes["get_default_memory_pool"] = lambda: SimpleNamespace(free_all_blocks=lambda: None)
    fake_cupy = SimpleNamespace(
        RawKernel=compile_kernel, cuda=memory, asnumpy=np.asarray, **attributes
    )
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)


@pytest.fixture(params=["cpu", "emulated", "cuda"])
def device(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated_gpu")
    elif request.param == "cuda":
        try:
            ensemble_gpu.import_cupy()
        except InputError as error:
            pytest.skip(str(error))
    return "cpu" if request.param == "cpu" else "cuda"
