"""The native engine, which compiles the traced field and its integrator into one program.

`kernel` assembles the generated code from `workspace`, `functions`, `lookups`, `ring`, `stepping`,
`tape` and `adjoint`. `engine` and `gradient` run it for one equation, and `ensemble_cpu` and
`ensemble_gpu` for an ensemble.
"""
