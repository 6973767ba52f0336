"""What no rewrite can bring into an engine, with advice on what to do instead."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxfix.targets.limit import ANY_OPERATOR, MISSING_OPERATOR, Limit

_TEXT = "Do the text processing on the host, and feed the engine token ids or numbers."
_CLASSICAL = {
    "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor": (
        "Run the trees in onnxruntime, or convert them to tensor operators before you export."
    ),
    "LinearClassifier LinearRegressor SVMClassifier SVMRegressor": (
        "Run it in onnxruntime, or export the same weights as MatMul and Add."
    ),
    "ZipMap": "Export without it (zipmap=False in skl2onnx), and label the columns on the host.",
    "ArrayFeatureExtractor Binarizer CastMap CategoryMapper DictVectorizer FeatureVectorizer "
    "Imputer LabelEncoder Normalizer OneHotEncoder Scaler": (
        "Do this step on the host, or export it with standard ONNX operators."
    ),
}


def _has_strings(values: Iterable[ir.Value | None]) -> bool:
    return any(value is not None and value.dtype == ir.DataType.STRING for value in values)


def _missing(operators: tuple[str, ...], reason: str, advice: str) -> Limit:
    return Limit(
        name=MISSING_OPERATOR,
        operators=operators,
        reason=reason,
        run_on="rtx-1.7",
        advice=advice,
    )


LIMITS = (
    Limit(
        name="string-input",
        operators=(ANY_OPERATOR,),
        reason="has no string tensors",
        run_on="rtx-1.7",
        applies=lambda node: _has_strings(node.inputs) and not _has_strings(node.outputs),
        advice=_TEXT,
    ),
    Limit(
        name="string-output",
        operators=(ANY_OPERATOR,),
        reason="has no string tensors",
        run_on="rtx-1.7",
        applies=lambda node: _has_strings(node.outputs),
        advice="Make the model output numbers, such as the class index, and look the text up on "
        "the host.",
    ),
    _missing(
        ("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer"),
        "has no operators for text",
        _TEXT,
    ),
    _missing(
        ("Multinomial",),
        "has no Multinomial operator, and no rewrite draws the same samples",
        "Output the logits and sample on the host. If only the distribution matters, export "
        "argmax(logits - log(-log(uniform))) instead.",
    ),
    _missing(
        ("PartitionedCall", "StatefulPartitionedCall"),
        "cannot run a TensorFlow function that tf2onnx left unconverted",
        "The file does not hold the function. Export again with no jit_compile=True on any "
        "tf.function. Keras sets that itself for a convolution with groups: use DepthwiseConv2D, "
        "or one convolution for each group.",
    ),
    *(
        _missing(
            tuple(f"ai.onnx.ml.{name}" for name in names.split()),
            "has none of the ai.onnx.ml operators",
            advice,
        )
        for names, advice in _CLASSICAL.items()
    ),
)
