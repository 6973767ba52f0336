"""The general cures: each is a rule, applied at a place where nothing told it to fire."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfix.errors import Declined, InputError, did_you_mean
from onnxfix.graph import Builder, operator
from onnxfix.graph.editing.functions import has_function_body
from onnxfix.graph.inference.shapes import infer
from onnxfix.graph.traits import operator_set
from onnxfix.healing.rewrites import OWN_REWRITES
from onnxfix.precision.retyping import copy_of
from onnxfix.rewrite import Context, NodeRule, Stage
from onnxfix.rewrite.discovery import builtin_rules, select_rules, selectors
from onnxfix.rewrite.rule import Replacement
from onnxfix.rewrite.runner import Rewrite, RuleFailed, run_rules
from onnxfix.settings import Settings
from onnxfix.targets import Target

BARRIER, EXPANSION = "barrier", "expand-function"
# These are exact for any node of their operators, or decline, whatever limit they were made for.
LOWERINGS = (
    "flatten-if",
    "lower-grid-sample",
    "lower-group-norm",
    "lower-logsoftmax",
    "lower-pool",
    "lower-resize",
    "lower-space-to-depth",
    "lower-stft",
    "vectorize-loop",
    EXPANSION,
)
RULES = (BARRIER, *OWN_REWRITES, *LOWERINGS)
# TensorRT has layers or kernels of its own for these, and their definitions lose no precision.
_WORTH_EXPANDING = operator_set("""
    AffineGrid Attention CenterCropPad Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu
    RotaryEmbedding Softmax Swish
""")


@dataclass(frozen=True)
class Cure:
    rule: str
    tensor: str
    """A result of the node that the rule is applied to."""

    def __str__(self) -> str:
        return f"{self.rule}:{self.tensor}"

    @classmethod
    def parse(cls, text: str) -> "Cure":
        rule, _, tensor = text.partition(":")
        if rule not in RULES or not tensor:
            raise InputError(
                f"--cure {text}: expected RULE:TENSOR, where RULE is one of {', '.join(RULES)}."
                f"{did_you_mean(rule, RULES) if tensor else ''}"
            )
        return cls(rule, tensor)


def suits(rule: str, node: ir.Node) -> bool:
    if rule == BARRIER:
        return True
    if rule in OWN_REWRITES:
        return OWN_REWRITES[rule].suits(node)
    if rule == EXPANSION:
        return node.op_type in _WORTH_EXPANDING and has_function_body(node)
    return operator(node) in _rule(rule).operators


def cured(
    model: ir.Model,
    cures: Sequence[Cure],
    target: Target,
    settings: Settings,
    banned: Collection[Rewrite] = (),
) -> ir.Model:
    """A cured copy, or `Declined`.

    The built-in rules then run again, to lower what a cure made. A cure that they undo is none.
    """
    unasked = (c for c in cures if c.rule not in OWN_REWRITES and str(c) not in settings.cure)
    if left_out := [cure for cure in unasked if selectors(_rule(cure.rule)) & {*settings.ignore}]:
        raise Declined(f"{left_out[0]}: --ignore leaves its rule out")
    barriers = tuple(cure.tensor for cure in cures if cure.rule == BARRIER)
    chosen = {rule.name for rule in select_rules(settings)}
    later = [rule for rule in builtin_rules() if rule.name in chosen and rule.stage > Stage.START]
    forced = [_Forced(cure) for cure in cures]
    context = Context(copy_of(model), target, replace(settings, barrier=barriers))
    infer(context.model)
    try:
        outcome = run_rules(context, [*forced, *later], banned, is_final=False)
    except RuleFailed as failure:
        raise Declined(str(failure)) from None
    if idle := next((rule for rule in forced if not rule.has_fired), None):
        reason = idle.refusal or f"no node that it suits makes a tensor {idle.cure.tensor!r}"
        raise Declined(f"{idle.cure}: {reason}")
    return outcome.model


class _Forced(NodeRule):
    stage = Stage.START

    def __init__(self, cure: Cure) -> None:
        self.cure, self.name, self.has_fired = cure, str(cure), False
        self.refusal: str | None = None

    def detect(self, node: ir.Node, context: Context) -> str | None:
        is_here = any(value.name == self.cure.tensor for value in node.outputs)
        if not is_here or self.has_fired or not suits(self.cure.rule, node):
            return None
        return _rule(BARRIER).detect(node, context) if self.cure.rule == BARRIER else "a cure"

    def fix(self, node: ir.Node, op: Builder, context: Context) -> Replacement:
        own = OWN_REWRITES.get(rule := self.cure.rule)
        try:
            replacement = own.fix(node, op) if own else _rule(rule).fix(node, op, context)
            if context.assumptions:
                raise Declined(f"it is exact only if {context.assumptions[0]}")
        except Declined as reason:
            self.refusal = str(reason)
            raise
        self.has_fired = True
        return replacement


def _rule(name: str) -> NodeRule:
    return next(r for r in builtin_rules() if r.name == name and isinstance(r, NodeRule))
