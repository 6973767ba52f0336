"""Export the models that FOLDER lacks, measure what it has no report of, and print the table.

python -m benchmarks.scoreboard FOLDER --jobs 8
"""

import argparse
import json
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from fnmatch import fnmatchcase
from pathlib import Path

from .catalog import ENTRIES
from .measuring import VARIANTS, Failed, measure, run
from .table import table


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks.scoreboard", description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the models and their reports")
    parser.add_argument("patterns", nargs="*", default=["*"], help="of names, such as '*.dynamo'")
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--limit", type=float, default=1800, help="seconds for one command")
    parser.add_argument("--flag", action="append", default=[], help="for onnxfix: --flag=--unsafe")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    names = [name for name in ENTRIES if any(fnmatchcase(name, p) for p in args.patterns)]
    (reports := args.folder / "reports").mkdir(parents=True, exist_ok=True)

    def export(name: str) -> Path:
        if not (model := args.folder / f"{name}.onnx").exists():
            run([sys.executable, "-m", f"{__package__}.export", name, model], args.limit, model)
        return model

    def score(model: Path, variant: str) -> None:
        if not (path := reports / f"{model.stem}.{variant}.json").exists():
            report = measure(model, variant, args.flag, args.limit)
            path.write_text(json.dumps(report))
            print(f"{model.stem}, {variant}: {report['seconds']:.0f} s", file=sys.stderr)

    models, unexported = [], 0
    with ThreadPoolExecutor(args.jobs) as pool:
        exports: dict[Future[Path], str] = {pool.submit(export, name): name for name in names}
        for future in as_completed(exports):
            try:
                models.append(future.result())
            except Failed as failure:
                unexported += 1
                print(f"{exports[future]} was not exported: {failure}", file=sys.stderr)
        models.sort(key=lambda model: names.index(model.stem))
        for job in [pool.submit(score, m, variant) for variant in args.variants for m in models]:
            job.result()

    def stored(name: str) -> dict[str, dict[str, object]]:
        paths = {variant: reports / f"{name}.{variant}.json" for variant in VARIANTS}
        return {v: json.loads(path.read_text()) for v, path in paths.items() if path.exists()}

    print(table({name: stored(name) for name in names}))
    return int(bool(unexported))


if __name__ == "__main__":
    sys.exit(main())
