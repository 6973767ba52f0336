import re
from collections.abc import Iterator

import onnx_ir as ir

from onnxfix.graph import all_values
from onnxfix.graph.io.load import repairs_of
from onnxfix.graph.io.stamp import record_renames, recorded_renames
from onnxfix.graph.names import Namer
from onnxfix.results import Rename
from onnxfix.rewrite import Context, Fault, ModelRule, Stage

# The dynamo exporter names a tensor after its ATen operator and a counter.
_ATEN = """
    _to_copy _unsafe_view add addmm alias bmm cat clamp clone contiguous conv[123]d convolution div
    expand flatten gelu getitem group_norm layer_norm leaky_relu linear log_softmax matmul
    max_pool2d mean mm mul permute relu reshape select sigmoid silu slice softmax squeeze stack sub
    sum tanh transpose type_as unsqueeze upsample_[a-z]+[123]d val view where
"""
_GENERATED = re.compile(
    "|".join(
        (
            r"\d+",
            r"\w+\.\d+",  # TorchScript's debug names: input.96
            r"onnx::\w+",
            r"/.*_output_\d+",
            r"(Identity|(Stateful)?PartitionedCall)(_\d+)?:\d+",
            r"Identity(_\d+)?",
            rf"({'|'.join(_ATEN.split())})_\d+",
        )
    )
)


class NameOutputs(ModelRule):
    """Give empty and exporter-generated output names a stable one.

    Names such as 1045, input.96, clone_33 and Identity:0 change with every export, so people
    bind those outputs by position, and TensorRT does not promise to keep the order. They become
    `output`, or `output_0`, `output_1` and so on by position in the ONNX file; --rename OLD=NEW
    chooses another name, for any output. Other names and the order stay. The table of old and
    new names is kept in the model's metadata.
    """

    name = "name-outputs"
    stage = Stage.FINISH
    changes_arithmetic = False
    example = (
        'g (float[4] x) => (float[4] "1045", float[4] mask) { "1045" = Neg(x) mask = Relu(x) }'
    )
    near_miss = (
        "g (float[4] x) => (float[4] p3, float[4] level_4) { p3 = Neg(x) level_4 = Relu(x) }"
    )

    def detect(self, context: Context) -> Iterator[Fault]:
        for rename in _plan(context):
            wanted = rename.old in context.settings.rename
            problem = f"is to be called {rename.new!r}" if wanted else "has a generated name"
            yield Fault(f"output {rename.position} ({rename.old!r}) {problem}")

    def fix(self, context: Context) -> None:
        model, plan = context.model, _plan(context)
        values = list(all_values(model.graph))
        new_names = {rename.new for rename in plan}
        namer = Namer([*new_names, *(value.name for value in values)])
        for value in values:
            if value.name in new_names:
                value.name = namer.fresh(value.name or "")
        for rename in plan:
            model.graph.outputs[rename.position].name = rename.new
        record_renames(model, plan)
        repairs_of(model).unnamed_outputs.clear()


def _plan(context: Context) -> list[Rename]:
    graph, wanted = context.model.graph, context.settings.rename
    unnamed = repairs_of(context.model).unnamed_outputs
    chosen = {rename.new for rename in recorded_renames(context.model)} | set(wanted.values())
    namer = Namer([*chosen, *(value.name for value in (*graph.inputs, *graph.outputs))])
    plan = []
    for position, value in enumerate(graph.outputs):
        old = "" if value.name in unnamed else value.name or ""
        if value.is_graph_input() or value in list(graph.outputs)[:position]:
            continue  # renaming it would rename another binding too
        if wanted.get(old, old) != old:
            plan.append(Rename(position=position, old=old, new=wanted[old]))
        elif old not in chosen and _is_generated(old, value, context.model):
            stem = "output" if len(graph.outputs) == 1 else f"output_{position}"
            plan.append(Rename(position=position, old=old, new=namer.fresh(stem)))
    return plan


def _is_generated(name: str, value: ir.Value, model: ir.Model) -> bool:
    if (exported_as := value.metadata_props.get("pkg.torch.onnx.original_node_name")) is not None:
        return not name or name == exported_as
    # tf2onnx uses Keras layer names, such as conv2d_11, which the model's author can see and set.
    if model.producer_name == "tf2onnx" and re.fullmatch(r"[a-z][a-z\d_]*", name):
        return False
    return not name or _GENERATED.fullmatch(name) is not None
