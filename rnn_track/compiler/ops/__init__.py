"""The lowering rule of each ATen operation. An operation without a rule is decomposed first."""

from rnn_track.compiler.ops import indexing, matmul, pointwise, reductions, views
from rnn_track.compiler.ops.registry import RULES, LoweringContext

__all__ = ["RULES", "LoweringContext", "indexing", "matmul", "pointwise", "reductions", "views"]
