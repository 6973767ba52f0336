from collections.abc import Iterator
from typing import ClassVar

from onnxfix.graph import all_values, runtime_inputs
from onnxfix.graph.io.stamp import record_reshaping, recorded_reshaping
from onnxfix.graph.names import names_of
from onnxfix.results import Rename
from onnxfix.rewrite import Context, Fault, ModelRule, Stage
from onnxfix.settings import Options


class RenameInputs(ModelRule):
    """Give an input the name that --rename asks for.

    Sizes and samples may go by either name. The old one is kept in the model's metadata, so that
    `verify` can pair the inputs.
    """

    name = "rename-inputs"
    stage = Stage.START
    changes_arithmetic = False
    example = 'g (float[2] "input.1") => (float[2] y) { y = Relu("input.1") }'
    example_options: ClassVar[Options] = {"rename": {"input.1": "image"}}
    near_miss = "g (float[2] image) => (float[2] y) { y = Relu(image) }"

    def detect(self, context: Context) -> Iterator[Fault]:
        for rename in _plan(context):
            yield Fault(f"input {rename.position} ({rename.old!r}) is to be called {rename.new!r}")

    def fix(self, context: Context) -> None:
        model, plan = context.model, _plan(context)
        inputs, record = runtime_inputs(model), recorded_reshaping(model)
        for rename in plan:
            for value in [value for value in all_values(model.graph) if value.name == rename.new]:
                value.name = names_of(model).values.fresh(rename.new)
            inputs[rename.position].name = rename.new
            record.rename(rename)
        record_reshaping(model, record)


def _plan(context: Context) -> list[Rename]:
    wanted, names = context.settings.rename, [v.name or "" for v in runtime_inputs(context.model)]
    return [
        Rename(position=position, old=name, new=wanted[name])
        for position, name in enumerate(names)
        if wanted.get(name, name) != name
    ]
