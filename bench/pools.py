"""Does separating lifetimes save memory? `python bench/pools.py FOLDER [TRACE ...]`.

It records each of `programs.py` on the CPU at two batch sizes, into FOLDER unless they are there.
A model learns from the smaller, and the larger is replayed. Further traces get no model.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from halomem import _cli
from programs import PROGRAMS

BATCHES = (2, 4)
# QuickPool's own first block, and the least that it takes later.
FIRST_BLOCKS = ("1MiB", "512MiB")


def halomem(*arguments: object) -> str:
    """The command's output. It runs in this process, which saves hundreds of starts."""
    sys.argv = ["halomem", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        _cli.main()
    return output.getvalue()


def replay(trace: Path, *flags: object) -> Any:
    return json.loads(halomem("replay", trace, "--json", *flags))


def recorded(folder: Path, name: str, batch: int) -> Path:
    trace, script = folder / f"{name}-{batch}.trace", Path(__file__).with_name("programs.py")
    if not trace.exists():
        run = [sys.executable, "-m", "halomem", "run", "--backend", "cpu", "--trace", str(trace)]
        subprocess.run([*run, str(script), name, str(batch)], check=True)
    return trace


def f1(score: dict[str, Any] | None) -> str:
    return "-" if score is None or score["f1"] is None else f"{score['f1']:.4f}"


def savings(trace: Path, first_block: str, model: Path | None) -> list[str]:
    """What one QuickPool reserves, and what two save by each source of lifetimes."""

    def run(*flags: object) -> Any:
        return replay(trace, "--pool", "quickpool", "--first-block", first_block, *flags)

    plain = run()
    sources = [
        model and ["--model", model],
        ["--lifetimes", "predicted"],
        ["--lifetimes", "oracle"],
    ]
    peaks = [flags and run(*flags)["peak_reserved_bytes"] for flags in sources]
    reserved = plain["peak_reserved_bytes"]
    saved = [f"{1 - peak / reserved:.1%}" if peak else "-" for peak in peaks]
    return [f"{plain['peak_live_bytes'] / reserved:.3f}", *saved]


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("traces", type=Path, nargs="*")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    cases: list[tuple[str, Path, Path | None]] = []
    header("F1 of the permanent class", "Program", "Permanent", "Forest", "Stacks", "No model")
    for name in PROGRAMS:
        learnt, judged = (recorded(options.folder, name, batch) for batch in BATCHES)
        model = options.folder / f"{name}.model"
        scores = json.loads(halomem("train", learnt, judged, "-o", model, "--json"))
        # That model has learnt from both.
        halomem("train", learnt, "-o", model)
        forest, online = scores["forest"], replay(judged)["prediction"]
        share = f"{forest['found'] + forest['missed']} of {forest['objects']}"
        row(name, share, f1(forest), f1(scores["stack_table"]), f1(online))
        cases.append((name, judged, model))
    cases += [(trace.stem, trace, None) for trace in options.traces]

    for first_block in FIRST_BLOCKS:
        title = f"Saved by two QuickPools, with first blocks of {first_block}"
        header(title, "Trace", "Live / reserved, one pool", "Model", "No model", "Oracle")
        for name, trace, learnt_model in cases:
            row(name, *savings(trace, first_block, learnt_model))

    sources = ("predicted", "ignored", "oracle")
    ratios = (f"Live / reserved, {source}" for source in sources)
    header("halomem's heap", "Trace", "Peak MiB", *ratios, "Remaps", "In the last step")
    for name, trace, _ in cases:
        outcome = replay(trace)
        live, steps = outcome["peak_live_bytes"], outcome["steps"]
        last = steps[-1]["remaps"] if len(steps) > 2 else "-"
        peaks = (replay(trace, "--lifetimes", it)["peak_reserved_bytes"] for it in sources)
        row(
            name,
            round(live / 2**20),
            *(f"{live / peak:.3f}" for peak in peaks),
            outcome["remaps"],
            last,
        )


if __name__ == "__main__":
    main()
