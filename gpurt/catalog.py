"""Where each op lives. The exports, ``plan``, ``prefer``, ``probe``, ``check`` and ``precompile`` follow from this."""

OPS = {
    "ragged_dot": "ops.ragged_dot",
    "moe": "ops.moe",
    "matmul": "ops.matmul",
    "quantize": "ops.quantize",
    "conv3d": "ops.conv3d",
    "conv3d_backward_data": "ops.conv3d",
    "conv3d_backward_weight": "ops.conv3d",
    "attention": "ops.attention",
    "attention_backward": "ops.attention",
    "top_k": "ops.top_k",
    "group_norm": "ops.group_norm",
    "rms_norm": "ops.rms_norm",
}
