"""Reading a MATLAB file in a subprocess, which runs this file as a script.

On a corrupt file, SciPy's reader may crash the interpreter or allocate unbounded memory.
"""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def load_matlab_variables(path: Path, max_bytes: int) -> dict[str, Any]:
    """Return the variables of a MATLAB file, or raise `ValueError` with the cause."""
    command = [sys.executable, "-P", __file__, str(path), str(max_bytes)]
    process = subprocess.run(
        command, capture_output=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}, check=False
    )
    # The pickle is written by the subprocess, and is not part of the file.
    result = "it is corrupt" if process.returncode else pickle.loads(process.stdout)
    if isinstance(result, str):
        raise ValueError(result)
    return result


def _serialize_variables(path: Path, max_bytes: int) -> bytes:
    """Return a pickle of the file's variables, or of the reason why they cannot be read."""
    from scipy.io import loadmat

    with suppress(ImportError, ValueError, OSError):  # not every system can limit memory
        import resource

        # zlib compresses by at most about 1000 to 1.
        memory_limit = 2**29 + 4 * min(1000 * path.stat().st_size, max_bytes)
        resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit))
    try:
        variables = loadmat(path, simplify_cells=True)
        content = pickle.dumps({name: variables[name] for name in variables if name[:2] != "__"})
        if len(content) <= max_bytes:
            return content
        reason = f"it decompresses to more than {max_bytes:,} bytes"
    except MemoryError:
        reason = f"it is corrupt, or decompresses to more than {max_bytes:,} bytes"
    except NotImplementedError:
        reason = "it is a version 7.3 file. Save it with save(..., '-v7')"
    except Exception as error:
        reason = f"it is corrupt, or is not a MATLAB file ({error})"
    return pickle.dumps(reason)


if __name__ == "__main__":
    sys.stdout.buffer.write(_serialize_variables(Path(sys.argv[1]), int(sys.argv[2])))
