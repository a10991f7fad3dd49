"""Time `acot --help` against an empty Typer program, and the cost of plugins.

Usage: python benchmarks/start_up.py
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUND_COUNT = 21
PLUGIN_COUNT = 50
ACOT_PROGRAM = "from acot_cli.main import main; main()"
PROGRAMS = {
    "An empty Typer program": "import typer; typer.run(lambda: None)",
    "The same without Rich formatting, as in acot": (
        "import typer; app = typer.Typer(add_completion=False, rich_markup_mode=None); "
        "app.command()(lambda: None); app()"
    ),
    "acot": ACOT_PROGRAM,
    "acot without its plugin commands": (
        "import sys, types; stub = sys.modules['acot_cli.plugins'] = types.ModuleType('plugins'); "
        f"stub.list_plugins = stub.check_plugin = lambda: None; {ACOT_PROGRAM}"
    ),
    f"acot with {PLUGIN_COUNT} installed plugins": (
        f"import os, sys; sys.path.append(os.environ['PLUGIN_DIRECTORY']); {ACOT_PROGRAM}"
    ),
}


def time_help_ms(program: str) -> tuple[float, float]:
    """Return the wall-clock time and the CPU time."""
    start, initial_usage = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", program, "--help"], check=True, stdout=subprocess.DEVNULL)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return 1000 * (time.perf_counter() - start), 1000 * (sum(usage[:2]) - sum(initial_usage[:2]))


def install_plugins(directory: Path) -> None:
    """Each plugin takes a second to import."""
    for name in (f"plugin_{index}" for index in range(PLUGIN_COUNT)):
        (directory / f"{name}.py").write_text("import time; time.sleep(1)")
        (metadata_directory := directory / f"{name}-1.dist-info").mkdir()
        (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (metadata_directory / "entry_points.txt").write_text(f"[acot.robots]\n{name} = {name}:Profile\n")


def main() -> None:
    timings: dict[str, list[tuple[float, float]]] = {name: [] for name in PROGRAMS}
    # An installed package has cached bytecode, which a checkout may lack.
    with (
        tempfile.TemporaryDirectory() as bytecode_directory,
        tempfile.TemporaryDirectory() as plugin_directory,
    ):
        install_plugins(Path(plugin_directory))
        os.environ.update(
            PYTHONPYCACHEPREFIX=bytecode_directory,
            PYTHONDONTWRITEBYTECODE="",
            PLUGIN_DIRECTORY=plugin_directory,
        )
        for _ in range(ROUND_COUNT):
            for name, program in PROGRAMS.items():
                timings[name].append(time_help_ms(program))
    medians = {
        name: list(map(statistics.median, zip(*pairs, strict=True))) for name, pairs in timings.items()
    }
    acot_wall_ms, acot_cpu_ms = medians["acot"]
    print("| `--help` of | Wall ms | CPU ms | acot's wall time ratio | acot's CPU time ratio |")
    print("|---|---|---|---|---|")
    for name, (wall_ms, cpu_ms) in medians.items():
        ratios = f"{acot_wall_ms / wall_ms:.2f} | {acot_cpu_ms / cpu_ms:.2f}"
        print(f"| {name} | {wall_ms:.0f} | {cpu_ms:.0f} | {ratios} |")


if __name__ == "__main__":
    main()
