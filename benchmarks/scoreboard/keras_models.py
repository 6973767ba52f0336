"""Keras's applications and two text classifiers, through tf2onnx."""

from pathlib import Path

import keras
import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from keras import layers


def write(architecture: str, path: Path) -> None:
    keras.utils.set_random_seed(0)
    is_text = architecture in ("lstm", "transformer")
    model = _text_classifier(architecture) if is_text else _application(architecture)
    signature = [tf.TensorSpec(model.input_shape, model.input.dtype, name="input")]
    function = tf.function(lambda given: {"logits": model(given)})
    onnx.save(tf2onnx.convert.from_function(function, signature, opset=17)[0], path)


def _text_classifier(architecture: str) -> keras.Model:
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(8000, 128)(tokens)
    for _ in range(2):
        if architecture == "lstm":
            x = layers.Bidirectional(layers.LSTM(64, return_sequences=True))(x)
        else:
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
            hidden = layers.Dense(512, activation="gelu")(x)
            x = layers.LayerNormalization()(x + layers.Dense(128)(hidden))
    return keras.Model(tokens, layers.Dense(20)(layers.GlobalAveragePooling1D()(x)))


def _application(architecture: str) -> keras.Model:
    """Its batch norms hold the statistics of one batch, as those of the torch models do."""
    make, rng = getattr(keras.applications, architecture), np.random.default_rng(0)
    # Preprocessing turns inputs of unit size into a nearly constant image, which rounding spoils.
    options = {"include_preprocessing": False} if architecture == "MobileNetV3Large" else {}
    model = make(input_shape=(224, 224, 3), weights=None, classifier_activation=None, **options)

    def calibrating(norm: layers.BatchNormalization) -> None:
        def call(x: tf.Tensor, **options: object) -> tf.Tensor:
            del norm.call
            channels = np.reshape(x, (-1, x.shape[-1]))
            norm.moving_mean.assign(channels.mean(0))
            norm.moving_variance.assign(channels.var(0) + np.square(channels).mean() / 4)
            norm.gamma.assign(rng.uniform(0.5, 1, norm.gamma.shape))
            norm.beta.assign(rng.uniform(0, 1, norm.beta.shape))
            return norm.call(x, **options)

        norm.call = call

    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            calibrating(layer)
    model(rng.standard_normal((2, 224, 224, 3), np.float32))
    return model
