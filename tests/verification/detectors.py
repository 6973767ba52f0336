"""A small two-stage detector, spelled as torchvision's exports are."""

import numpy as np
import onnx

from tests.support import at_opset

ANCHORS, WIDTH = 300, 32
_CONSTANTS = """int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] flat = {-1},
    int64[2] lane = {0, 1}, int64[1] most = {200}, int64[1] shown = {100}, int64 none = {0},
    float least = {0.275}, float[1] overlap = {0.5}, float[1] last_overlap = {0.3},
    float stretch = {1.0}, float lowest = {0}, float highest = {2}, int64 first_label = {1}"""


def suppressed(boxes, scores, overlap, kept):
    """The If skips NonMaxSuppression when there are no boxes."""
    return f"""{kept}_count = Size({scores}) {kept}_is_empty = Equal({kept}_count, none)
    {kept} = If({kept}_is_empty) <
        then_branch = a () => (int64[0] {kept}_p) {{ {kept}_p = Constant<value=int64[0] {{}}>() }},
        else_branch = b () => (int64[] {kept}_q) {{
            {kept}_b = Unsqueeze({boxes}, zero) {kept}_s = Unsqueeze({scores}, lane)
            {kept}_rows = NonMaxSuppression({kept}_b, {kept}_s, most, {overlap})
            {kept}_column = Gather<axis=1>({kept}_rows, two)
            {kept}_q = Squeeze({kept}_column, one) }}>"""


TWO_STAGES = f"""g (float[{ANCHORS},{WIDTH}] image)
    => (float[K,4] boxes, int64[K] labels, float[K] scores) <{_CONSTANTS}> {{
    mixed = MatMul(image, backbone) x = Tanh(mixed)
    logit = MatMul(x, objectness) logits = Reshape(logit, flat) chances = Sigmoid(logits)
    offsets = MatMul(x, regression) decoded = Add(anchors, offsets)
    best, top = TopK(chances, most) top_boxes = Gather(decoded, top)
    {suppressed("top_boxes", "best", "overlap", "proposed")}
    proposals = Gather(top_boxes, proposed) sources = Gather(top, proposed)
    corner, far_corner = Split<axis=1>(proposals) sides = Sub(far_corner, corner)
    area = ReduceProd<axes=[1], keepdims=0>(sides) scale = Log(area) floored = Floor(scale)
    clipped = Clip(floored, lowest, highest) level = Cast<to=7>(clipped)
    pooled = Gather(x, sources) bias = Gather(levels, level) features = Add(pooled, bias)
    classes = MatMul(features, classifier) shares = Softmax(classes)
    label = ArgMax<axis=1, keepdims=0>(shares) score = ReduceMax<axes=[1], keepdims=0>(shares)
    is_sure = Greater(score, least) places = NonZero(is_sure) sure = Squeeze(places, zero)
    sure_boxes = Gather(proposals, sure) sure_scores = Gather(score, sure)
    {suppressed("sure_boxes", "sure_scores", "last_overlap", "kept")}
    final = Slice(kept, zero, shown) rows = Gather(sure, final)
    found = Gather(proposals, rows) boxes = Mul(found, stretch) scores = Gather(score, rows)
    own_labels = Gather(label, rows) labels = Add(own_labels, first_label) }}"""


def changed(text, *changes):
    """`changes` are pairs of an old and a new piece of text."""
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def detector(*changes):
    """Its scores lie so close together that rounding reorders them."""
    model, rng = at_opset(17, changed(TWO_STAGES, *changes)), np.random.default_rng(0)
    corners = rng.uniform(0, 20, (ANCHORS, 2))
    backbone = rng.normal(0, 0.3, (WIDTH, WIDTH))
    weights = {
        "backbone": backbone - backbone.mean(0),
        "objectness": rng.normal(0, 0.1, (WIDTH, 1)),
        "regression": rng.normal(0, 0.02, (WIDTH, 4)),
        "anchors": np.hstack([corners, corners + rng.uniform(2, 5, (ANCHORS, 2))]),
        "levels": rng.normal(0, 1, (3, WIDTH)),
        "classifier": rng.normal(0, 0.03, (WIDTH, 4)),
    }
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f"), name))
    return model


def pictures(count=4):
    """The backbone cancels their mean, which magnifies rounding."""
    rng = np.random.default_rng(1)
    return [{"image": rng.normal(4, 1, (ANCHORS, WIDTH)).astype("f")} for _ in range(count)]
