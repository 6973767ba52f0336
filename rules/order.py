"""The order of rules that compete: the model rules of a stage, or node rules for one operator.

Each chain names rules in the order in which they are tried. A node goes to the first rule that
fixes it, and rules for every operator come after those that name it.
"""

CHAINS = (
    """densify-weights distinct-outputs double-interface flatten-outputs initializer-inputs
    inline-functions input-rank int8-interface interface-types mistyped-casts raise-opset
    remove-dead-nodes sort-nodes stale-value-info unique-tensor-names""",
    "lower-opset name-nodes name-outputs",
    "drop-unused-outputs fold-operands",
    "fold-constants spell-defaults",
    "carry-types expand-function",
    "fuse-layer-norm fuse-rms-norm",
    "fp32-statistics scale-norm",
    "fp32-statistics respell-norm",
    "bypass-if lower-guarded-squeeze pad-if-branches sink-into-if",
    "lower-appended-sequence lower-loop-slice lower-loop-trips",
    "lower-loop-counter unroll-loop",
    "defer-size lower-operand-type lower-pad",
    "defer-size lower-float-range lower-range",
    "defer-size slice-axes",
    "defer-size lower-topk sort-topk",
    "drop-default-reduction lower-scatter-reduction",
    "lower-bit-cast lower-float-bit-cast",
    "lower-bool-reduction lower-trivial-reduction",
    "lower-logsumexp lower-trivial-reduction",
    "lower-ceil-mode lower-pool",
    "lower-conv-rank lower-dynamic-conv",
    "lower-conv-transpose lower-dilated-conv-transpose lower-operand-type",
    "lower-einsum lower-integer-product lower-vector-matmul",
    "lower-grid-sample lower-operand-type respell-grid-sample",
    "lower-group-norm widen-instance-norm",
    "lower-input-forget lower-lstm-clip lower-ragged-half",
    """lower-operand-type lower-ragged-half lower-recurrent-cast lower-recurrent-direction
    lower-recurrent-layout name-omitted-outputs""",
    "lower-operand-type lower-vector-softmax",
    "lower-operand-type lower-space-to-depth",
    "lower-operand-type lower-resize",
    "lower-trilu spell-trilu-upper",
)
