import os

import numpy as np
import onnx
import pytest
from polygraphy.json import save_json

import onnxfix
from onnxfix.graph.io.load import from_proto
from onnxfix.runtime.inputs.generate import generate
from onnxfix.runtime.inputs.samples import read_samples
from onnxfix.runtime.inputs.sizes import SizeChoice
from onnxfix.settings import Settings
from tests.support import parse

TEXT_MODEL = """
    g (int64[B,S] ids, int64[B,S] keep) => (float[B,S] y)
    <float[3] table = {1, 2, 3}, float one = {1}> {
        e = Gather(table, ids) k = Cast<to=1>(keep) m = Sub(one, k) y = Add(e, m)
    }"""
SAMPLE = {"ids": np.array([[0, 2, 1]], np.int32), "keep": np.array([[1.0, 1, 0]])}


def read(path):
    return list(read_samples([path], from_proto(parse(TEXT_MODEL)).graph.inputs))


def write_test_data_set(folder):
    (folder / "test_data_set_0").mkdir()
    for position, array in enumerate(SAMPLE.values()):
        tensor = onnx.numpy_helper.from_array(array)
        onnx.save_tensor(tensor, folder / "test_data_set_0" / f"input_{position}.pb")


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: np.savez(folder / "a.npz", **SAMPLE, expected=np.ones(3)),
        lambda folder: [np.save(folder / f"{name}.npy", array) for name, array in SAMPLE.items()],
        lambda folder: save_json([SAMPLE], str(folder / "a.json")),
        write_test_data_set,
    ],
    ids=["npz", "npy", "polygraphy", "test_data_set"],
)
def test_every_format_is_read_and_converted_to_the_inputs_types(tmp_path, save):
    save(tmp_path)
    (feeds,) = read(tmp_path)
    assert {name: (str(a.dtype), a.tolist()) for name, a in feeds.items()} == {
        "ids": ("int64", [[0, 2, 1]]),
        "keep": ("int64", [[1, 1, 0]]),
    }


def test_float64_samples_suit_a_float32_input(tmp_path):
    np.save(tmp_path / "x.npy", np.linspace(-1, 1, 4))
    model = parse("g (float[4] x) => (float[4] y) { y = Elu(x) }")
    verification = onnxfix.apply(model, inputs=tmp_path / "x.npy", verify="reference").verification
    assert (verification.level, verification.inputs, verification.samples) == (
        "reference",
        "real",
        1,
    )


def test_samples_are_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    np.savez(tmp_path / "a.npz", ids=np.array([Trap()]), keep=np.ones(1))
    with pytest.raises(onnxfix.InputError, match="not plain numpy data"):
        read(tmp_path / "a.npz")
    assert not (tmp_path / "sprung").exists()


def test_generated_indices_are_in_range_and_masks_have_padding():
    feeds = generate(from_proto(parse(TEXT_MODEL)), {"ids": (4, 32), "keep": (4, 32)}, seed=0)
    assert set(feeds["ids"].flat) == {0, 1, 2}
    assert feeds["keep"][:, 0].all()
    assert not feeds["keep"][:, -1].any()


def test_generated_images_suit_the_strides_and_come_in_two_sizes():
    model = parse("""
        g (float[N,C,H,W] x) => (float[] y) <float[1,2,1,1] w = {1, 2}> {
            a = Conv<strides=[8,8]>(x, w) y = MaxPool<kernel_shape=[8,8], strides=[8,8]>(a)
        }""")
    small, large = next(SizeChoice(from_proto(model), Settings()).attempts())
    assert (small["x"], large["x"]) == ((1, 2, 128, 192), (2, 2, 256, 320))


def test_other_sizes_are_tried_when_the_first_do_not_run():
    model = parse("g (float[A,B] x) => (float[A,B] y) { s = MatMul(x, x) y = Elu(s) }")
    assert onnxfix.apply(model, verify="reference").verification.level == "reference"
