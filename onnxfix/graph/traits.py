"""What kind of thing each operator does. A pass that needs another set derives it from these."""


def operator_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = operator_set("Flatten Identity Reshape Squeeze Unsqueeze")
"""The same elements in the same order."""
GATHERS = operator_set("Gather GatherElements GatherND")
SCATTERS = operator_set("ScatterElements ScatterND")
BLOCK_MOVES = operator_set("DepthToSpace SpaceToDepth")
SELECTIONS = VIEWS | GATHERS | operator_set("Expand Slice Split Tile Transpose")
"""Each element of the result is an element of the first input."""
MOVES = SELECTIONS | BLOCK_MOVES | SCATTERS | operator_set("Concat Pad ReverseSequence Trilu Where")
"""Each element of the result is an element of an input, or zero. A scatter may also reduce."""
SIZE_READERS = operator_set("Shape Size")
SIZED_BY_DATA = operator_set("Compress NonMaxSuppression NonZero Unique")
"""The values that they read decide how much they return."""

BASIC_ARITHMETIC = operator_set("Add Div Max Min Mul Sub")
ARITHMETIC = BASIC_ARITHMETIC | {"Mod", "Pow", "Sum"}
ORDERINGS = operator_set("Greater GreaterOrEqual Less LessOrEqual")
COMPARISONS = ORDERINGS | {"Equal"}
FLOAT_TESTS = operator_set("IsInf IsNaN")
LOGIC = operator_set("And Not Or Xor")
ROUNDINGS = operator_set("Ceil Floor Round")
COMMON_FUNCTIONS = operator_set(
    "Abs Cos Erf Exp LeakyRelu Log Neg Reciprocal Relu Sigmoid Sin Sqrt Tanh"
)
"""The functions of one number that most exports have."""
ACTIVATIONS = operator_set("""
    Celu Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Sigmoid Softplus Softsign Tanh
    ThresholdedRelu
""")
ELEMENTWISE = operator_set("Acos Acosh Asin Asinh Atan Atanh Cast Cosh Mean Sign Sinh Tan Where")
"""Each element of the result comes from the same place in every input, after broadcasting."""
ELEMENTWISE |= ARITHMETIC | COMPARISONS | FLOAT_TESTS | LOGIC | ROUNDINGS
ELEMENTWISE |= COMMON_FUNCTIONS | ACTIVATIONS
COMMUTATIVE = operator_set("Add And Equal Max Min Mul Or Xor")

FOLDS = operator_set("ReduceMax ReduceMin ReduceProd ReduceSum")
"""Reductions that repeat one operation of two numbers."""
TRANSFORMING_REDUCTIONS = operator_set("ReduceL1 ReduceL2 ReduceLogSum ReduceSumSquare")
"""Reductions that change an element even when it is alone."""
REDUCTIONS = FOLDS | TRANSFORMING_REDUCTIONS | {"ReduceLogSumExp", "ReduceMean"}
MEANS = operator_set("GlobalAveragePool ReduceMean")
POOLS = operator_set("AveragePool LpPool MaxPool")
NORMS = operator_set("GroupNormalization InstanceNormalization LayerNormalization RMSNormalization")

LINEAR_LAYERS = operator_set("Conv ConvTranspose Gemm MatMul")
PRODUCTS = LINEAR_LAYERS | {"Einsum"}
RECURRENT = operator_set("GRU LSTM RNN")
QUANTIZERS = operator_set("DynamicQuantizeLinear QuantizeLinear")
CONTROL_FLOW = operator_set("If Loop Scan")
RANDOM = operator_set(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)

SIZE_INPUTS = {
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
}
"""The positions of the inputs whose values set the size of the result."""
