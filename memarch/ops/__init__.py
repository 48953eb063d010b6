"""The few cores that every layer is built on, each with a reference and faster backends.

Sequences are `[batch, time, heads, dim]`, recurrent states `[batch, heads, d_k, d_v]`, gates are
logarithms, and the default scale is d_k^-½.
"""

from memarch.ops import library as library  # registers torch.ops.memarch
from memarch.ops.dispatch import BackendError
from memarch.ops.experts import swiglu_experts
from memarch.ops.recurrence import gated_delta_rule, linear_recurrence
from memarch.ops.scan import elementwise_scan
from memarch.ops.softmax import softmax_attention
from memarch.ops.topk import topk_gather, topk_search
from memarch.ops.ttt import TTTState, ttt_linear

__all__ = [
    "BackendError",
    "TTTState",
    "elementwise_scan",
    "gated_delta_rule",
    "linear_recurrence",
    "softmax_attention",
    "swiglu_experts",
    "topk_gather",
    "topk_search",
    "ttt_linear",
]
