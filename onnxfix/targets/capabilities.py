"""Names for the ranges of releases that other code asks about, with `Target.includes`.

A use of an operator that a release refuses is a `Limit`. These guide a choice between two forms.
"""

from onnxfix.targets.releases import OLD_RTX

NO_BFLOAT16 = NO_INT4 = NO_SCALAR_DEQUANTIZE = "8.5-8.6"
NO_INT8_BINDING = NO_INT8_CONVOLUTION = OLD_RTX
NO_INT4_INTO_FLOAT = OLD_RTX
"""The engine builds, and then cannot be loaded."""
ALWAYS_TF32_FOR_MATRICES = OLD_RTX
"""With the flag cleared too. Some kernels of convolutions do the same."""
NO_UNEVEN_PADS_IN_3D_DECONVOLUTION = "8.5"
CUMSUM_AS_LOOP = "8.5-10"
"""The parser turns CumSum into a loop over the elements."""
NO_SELECTION_IN_IF = "rtx"
"""Even if shapes decide the If, once the profile reaches both branches."""
SKIPS_EMPTY_KERNELS = "rtx"
"""Even one that also computes numbers for other kernels. It was seen with 1.4."""
ONE_NAMESPACE = "8.5-10.1"
"""Separate subgraphs cannot use the same name for a tensor."""
EVERY_TENSOR_UNDER_2_31 = "8.5-8.6"
"""Later releases keep that limit on the elements of a tensor for some layers, convolutions too."""
ONE_PLUGIN_FLAG = "8.5"
"""trtexec has --plugins, and neither --staticPlugins nor --dynamicPlugins."""
FAST_IMAGE_STEM = "8.5-11"
"""A strided first convolution of overlapping windows is fast as it is. It was seen with 8.5."""
PAYS_FOR_CHANNEL_ARITHMETIC = "rtx"
"""A Mul or an Add after a layer is computed, not folded into it. It was seen with 1.4."""
SCALES_CHANNELS_LATE = "rtx"
"""An INT8 matrix product stores its sums as floats, and a later kernel applies the scale of each
channel. FP16 overflows there. It was seen in engines of 1.4, and in the builder's log of 1.7."""
KEEPS_ATTENTION_ARTIFACTS = "8.5-8.6"
"""Attention is slower without its NaN guard or its repeated mask. It was seen with 8.5."""

INT8_BINDING_REASON = "TensorRT-RTX before 1.7 cannot bind it"
ALWAYS_TF32_REASON = "TensorRT-RTX before 1.7 may use TF32 all the same for FP32 matrix products"
INT8_CONVOLUTION_REASON = "TensorRT-RTX before 1.7 has no INT8 convolution"
INT8_CONVOLUTION_ADVICE = "pass --target rtx-1.7, or name a classic TensorRT"
BFLOAT16_ADVICE = "choose --precision fp16, or a target from 10 on"
