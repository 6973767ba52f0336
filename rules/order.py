"""The order of rules that compete: the model rules of a stage, or node rules for one operator.

Each chain names rules in the order in which they are tried. A node goes to the first rule that
fixes it, and rules for every operator come after those that name it.
"""

CHAINS = (
    # Each of these takes names and sizes as those before it leave them.
    """rename-inputs bind-inputs integer-size-inputs distinct-dimensions dynamic-batch baked-batch
    freeze-shapes requantize""",
    # Lowering the opset makes nodes, so names come last.
    "lower-opset name-nodes name-outputs",
    # Removing an If, or mending it where it stands, is cheaper than copying nodes into it.
    "bypass-if lower-guarded-squeeze pad-if-branches sink-into-if",
    # A node that needs only another type or spelling keeps its native layer.
    "carry-types expand-function",
    "drop-unused-outputs fold-operands",
    "defer-size lower-float-range lower-range",
    "defer-size lower-operand-type lower-pad",
    "defer-size lower-topk sort-topk",
    "defer-size slice-axes",
    # There is no use in respelling a node that has to go.
    "fold-constants spell-defaults",
    "lower-grid-sample lower-operand-type respell-grid-sample",
    "lower-group-norm widen-instance-norm",
    "lower-trilu spell-trilu-upper",
    # The rest are ordered only so that the result does not vary.
    """channel-slopes densify-weights distinct-outputs double-interface flatten-outputs
    initializer-inputs inline-functions input-rank int8-interface interface-types mistyped-casts
    mistyped-integers raise-opset remove-dead-nodes sort-nodes stale-value-info
    unique-tensor-names""",
    "cast-constant-outputs cancel-transposes",
    "drop-idle-arithmetic fold-conv-scale lower-rank",
    "flatten-pooled-conv split-fusion",
    "fuse-layer-norm fuse-rms-norm",
    "fp32-statistics respell-norm",
    "fp32-statistics scale-norm",
    "lower-appended-sequence vectorize-loop lower-loop-slice lower-loop-trips",
    "lower-loop-counter unroll-loop",
    "drop-default-reduction lower-scatter-reduction",
    "lower-bit-cast lower-float-bit-cast",
    "lower-bool-reduction lower-trivial-reduction",
    "lower-logsumexp lower-trivial-reduction",
    "lower-ceil-mode lower-pool",
    "lower-conv-rank lower-dynamic-conv",
    "lower-conv-transpose lower-dilated-conv-transpose lower-operand-type",
    "lower-einsum lower-integer-product lower-vector-matmul",
    "lower-input-forget lower-lstm-clip lower-ragged-half",
    """lower-operand-type lower-ragged-half lower-recurrent-cast lower-recurrent-direction
    lower-recurrent-layout name-omitted-outputs""",
    "lower-operand-type lower-resize",
    "lower-operand-type lower-space-to-depth",
    "lower-operand-type lower-vector-softmax",
)
