"""The onnxfix command that follows from a diagnosis."""

from pathlib import Path

from onnxfix.api import shell
from onnxfix.settings import OPTIONS, Settings
from onnxfix.settings.kinds import DIMENSIONS, SHAPES

SHAPE_OPTIONS = [name for name, option in OPTIONS.items() if option.kind in (SHAPES, DIMENSIONS)]


def onnxfix_command(verb: str, model: str, flags: list[str], settings: Settings) -> str:
    """With those of the settings that it needs in order to see the same thing."""
    words = ["onnxfix", verb, shell.operand(model), *flags]
    words += [f"--plugin={name}" for name in settings.plugin]
    words += [f"--plugin-lib={path}" for path in settings.plugin_lib]
    given = {"target": settings.target, "tensorrt-python": settings.tensorrt_python}
    if verb == "check":
        settings = Settings()  # it takes no samples
    words += [f"--inputs={item}" for item in settings.inputs if isinstance(item, Path)]
    words += [
        f"--dim={name}={low}:{usual}:{high}" for name, (low, usual, high) in settings.dim.items()
    ]
    given |= {"data-loader-script": settings.data_loader_script}
    for option in (option for option in SHAPE_OPTIONS if option != "dim"):
        for name, shape in getattr(settings, option).items():
            words.append(f"--{option.replace('_', '-')}={name}:{list(shape)}".replace(", ", ","))
    if verb == "diagnose":
        given |= {"precision": settings.precision}
        given |= {"tolerance": str(settings.tolerance)} if settings.tolerance else {}
        words += [f"--tolerance={name}={x}" for name, x in settings.output_tolerances.items()]
    words += [f"--{name}={v}" for name, v in given.items() if v and f"--{name}" not in flags]
    return shell.join(words)
