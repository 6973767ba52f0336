"""Which operators each release parses.

Sources, for 8.5 to 10.1: the importers and checkers in onnx-tensorrt's release branches. For later
classic releases: its docs/operators.md of 10.15, and the release notes in NVIDIA/TensorRT. For
TensorRT-RTX: `OnnxParser.supports_operator` in 1.4 and 1.7. A release between two sources is taken
to be like the older one, which at worst costs a rewrite that was not needed.
"""

from onnxfix.targets.releases import OLD_RTX

_EVERY_RELEASE = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast
    Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace
    DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU Gather
    GatherElements GatherND Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
    GreaterOrEqual GridSample HardSigmoid HardSwish Identity If InstanceNormalization IsNaN LRN LSTM
    LeakyRelu Less LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul Max MaxPool Mean
    MeanVarianceNormalization Min Mod Mul Neg Not OneHot Or PRelu Pad Pow QuantizeLinear RNN
    RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
    Relu Reshape Resize ReverseSequence Round Scan ScatterElements ScatterND Selu Shape Shrink
    Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub
    Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Where Xor
"""
_DEPRECATED = "ImageScaler ParametricSoftplus ScaledTanh Scatter Upsample"

# The releases that lack each group. An operator that is not named here is in no release.
_STANDARD = {
    "8.5": "GroupNormalization IsInf LayerNormalization",
    "8.5-8.6": "CastLike Gelu Hardmax Mish",
    "8.5-10.0, rtx": "DeformConv",
    "8.5-10.3": "BlackmanWindow HammingWindow HannWindow",
    "8.5-10.4": "STFT",
    "8.5-10.13": "Attention",
    "8.5-10.14": "RMSNormalization RotaryEmbedding TensorScatter",
    f"8.5-10, {OLD_RTX}": "Swish",
    "8.5-11.1, rtx": "DFT",
    # TensorRT-RTX 1.7 parses these into plugins that its wheels lack.
    "8.5+, rtx": "CausalConvWithState LinearAttention",
    OLD_RTX: "RoiAlign",
    # TensorRT-RTX parses these two, and then has nothing to build them from.
    "rtx": "NonMaxSuppression NonZero",
}
# The parser goes by name alone, so it also hands com.microsoft's Attention, Range and the like to
# the standard operator's importer. Their inputs or types differ, so they count as missing.
_ONNXRUNTIME = {
    "8.5-8.6": "com.microsoft.Gelu",
    "8.5+": """
        SimplifiedLayerNormalization com.microsoft.GroupQueryAttention com.microsoft.MatMulNBits
        com.microsoft.QMoE com.microsoft.RotaryEmbedding
        com.microsoft.SkipSimplifiedLayerNormalization
    """,
    f"8.5+, {OLD_RTX}": "com.microsoft.MultiHeadAttention",
}
# NVIDIA's own operators, which its tools write in more than one domain.
_NVIDIA = {
    "": """
        TRT_AveragePool TRT_Conv TRT_Deconv TRT_FloorDiv TRT_Gather TRT_MatMul
        TRT_MaxAverageBlendPool TRT_MaxPool TRT_RaggedSoftmax TRT_Resize TRT_Scale TRT_Shuffle
        TRT_Slice TRT_TopK_Min
    """,
    "10+, rtx": "TRT_FullyConnected TRT_RNNv2",
    "11+, rtx": "TRT_PluginV2",
    "8.5": "TRT_FP8DequantizeLinear TRT_FP8QuantizeLinear",
    "8.5-8.6": "TRT_INT4DequantizeLinear TRT_INT4QuantizeLinear",
    # No source gives the classic release that brought these, and nothing can replace them: they
    # are let through from the first release that was not read.
    "8.5-10.1": """
        DistCollective TRT_BlockDequantize TRT_BlockQuantize TRT_DynamicQuantize
        TRT_FP4DynamicQuantize TRT_MXFP8DequantizeLinear TRT_MXFP8DynamicQuantize
        TRT_MXFP8QuantizeLinear TRT_QuantizedAttention
    """,
    f"8.5-10, {OLD_RTX}": "TRT_Attention TRT_KVCacheUpdate TRT_MoE",
}


def _by_name(groups: dict[str, str]) -> dict[str, str | None]:
    return {name: spec or None for spec, names in groups.items() for name in names.split()}


_RELEASES_WITHOUT = _by_name({"": _EVERY_RELEASE + _DEPRECATED} | _STANDARD) | _by_name(
    _ONNXRUNTIME
)
_RELEASES_WITHOUT_NVIDIA = _by_name(_NVIDIA)


def releases_without(operator: str) -> str | None:
    """The releases that cannot import `operator`; None when all can."""
    if operator in _RELEASES_WITHOUT:
        return _RELEASES_WITHOUT[operator]
    return _RELEASES_WITHOUT_NVIDIA.get(operator.rpartition(".")[2], "all")
