"""A compiler from torch functions to machine code, C and CUDA. It is independent of the solver.

| Stage | Modules |
|---|---|
| Trace to an FX graph | `trace`, `trace_cache`, `pullback`, `precision`, `torch_internals` |
| Detect what a trace would miss | `call_recorder`, `side_effects`, `captured_scalars` |
| Lower to the IR | `lower`, `ops`, `narrow_integers`, `loops`, `tensors`, `ir` |
| Vectorize across ensemble members | `vectorize`, `uniformity`, `lane_layouts` |
| Generate code | `legalize`, `llvm_backend`, `jit`, `c_backend` |
"""
