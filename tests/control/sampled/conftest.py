"""A fixture that compiles exported C."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

C_FLAGS = "-std=c99 -pedantic -Wall -Wextra -Werror -O1 -shared -fPIC"


class ExportedController:
    """Exported C, compiled with warnings as errors, behind the `step` of a Python controller."""

    def __init__(self, directory, output_shape, real="double"):
        if shutil.which("cc") is None:
            pytest.skip("there is no C compiler")
        (directory / "size.c").write_text(
            '#include "controller.h"\nint size(void) { return sizeof(controller_state); }\n'
            "void *no_rate = NULL;\n"
        )
        command = ["cc", *C_FLAGS.split(), "controller.c", "size.c", "-o", "controller.so", "-lm"]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[:2000]
        self.library = ctypes.CDLL(str(directory / "controller.so"))
        self.state = (ctypes.c_double * (self.library.size() // 8))()
        self.library.controller_missed.restype = ctypes.c_long
        self.library.controller_init(self.state)
        self.output_shape = output_shape
        self.dtype = np.float64 if real == "double" else np.float32

    @property
    def missed(self):
        return self.library.controller_missed(self.state)

    def step(self, t, *inputs):
        u = np.zeros(self.output_shape, self.dtype)
        arrays = [x if x is None else np.ascontiguousarray(x, self.dtype) for x in (*inputs, u)]
        pointers = [x if x is None else x.ctypes for x in arrays]
        self.status = self.library.controller_step(self.state, ctypes.c_double(t), *pointers)
        return u.astype(np.float64)


@pytest.fixture(scope="session")
def compile_export():
    return ExportedController
