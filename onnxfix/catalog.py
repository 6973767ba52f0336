"""Lists the built-in rules from their source, because importing them means importing onnx."""

import ast
import importlib.util
from dataclasses import dataclass
from pathlib import Path

PACKAGE = "onnxfix_rules"


@dataclass(frozen=True)
class Entry:
    name: str
    family: str
    documentation: str
    unsafe: bool

    @property
    def summary(self) -> str:
        return self.documentation.partition("\n")[0]


def rule_modules() -> dict[str, Path]:
    """Each rule file by import name. Helpers start with an underscore, or their folder does."""
    spec = importlib.util.find_spec(PACKAGE)
    assert spec is not None and spec.origin is not None
    files = sorted(Path(spec.origin).parent.glob("[!_]*/[!_]*.py"))
    return {f"{PACKAGE}.{file.parent.name}.{file.stem}": file for file in files}


def entries() -> list[Entry]:
    found = []
    for file in rule_modules().values():
        for definition in ast.parse(file.read_bytes()).body:
            if isinstance(definition, ast.ClassDef) and "name" in (fields := _literals(definition)):
                documentation = ast.get_docstring(definition) or ""
                family = file.parent.name.replace("_", "-")
                unsafe = bool(fields.get("unsafe"))
                found.append(Entry(str(fields["name"]), family, documentation, unsafe))
    return sorted(found, key=lambda entry: (entry.family, entry.name))


def _literals(definition: ast.ClassDef) -> dict[str, object]:
    return {
        ast.unparse(statement.targets[0]): statement.value.value
        for statement in definition.body
        if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Constant)
    }
