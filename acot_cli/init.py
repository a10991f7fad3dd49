"""acot init"""

from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from acot_cli.output import JsonFlag, print_result

# The package exists only once acot is installed. Otherwise, use the checkout's templates directory.
TEMPLATE_DIRECTORY = (
    files("acot_templates") if find_spec("acot_templates") else Path(__file__).parents[1] / "templates"
)
TEMPLATES = {
    file.name.removesuffix(".toml"): file
    for file in sorted(TEMPLATE_DIRECTORY.iterdir(), key=lambda file: Path(file.name).stem)
    if file.name.endswith(".toml")
}
TEMPLATE_HELP = (
    "tiny and tiny-long train on a CPU, smolvlm suits a 12 GB GPU and pi05 a 24 GB one. "
    "The paper's recipes take several GPUs, and ablate-* compare variants. "
    "agilex, so101 and lerobot are robot profiles. One of:"
    "\n\n\b\n"  # Keeps the list from being wrapped at its hyphens.
) + "\n".join(TEMPLATES)


def init(
    template: Annotated[str, typer.Argument(metavar="TEMPLATE", help=TEMPLATE_HELP)],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The file to write. Default: config.toml, or ROBOT.toml."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a training config or a robot profile."""
    from acot.errors import AcotError, suggest_choice
    from acot.robots.profile import ROBOTS
    from acot.utils.filesystem import write_text

    if template not in TEMPLATES:
        hints = dict.fromkeys([suggest_choice(template, TEMPLATES), f"Choose from: {', '.join(TEMPLATES)}."])
        raise AcotError(f"Unknown template '{template}'. {' '.join(hints)}")
    output = output or Path(f"{template}.toml" if template in ROBOTS.built_in else "config.toml")
    if output.exists():
        raise AcotError(f"{output} already exists. Delete it, or choose another name with -o.")
    write_text(output, TEMPLATES[template].read_text(encoding="utf-8"))
    command = "ablate" if template.startswith("ablate-") else "train"
    hint = f"Set data.path in it, then run: acot {command} {quote(str(output))}"
    if template in ROBOTS.built_in:
        hint = f"Set its ports and cameras, then run: acot robot check --robot {quote(str(output))}"
    print_result({"config": output}, f"Wrote {output}. {hint}", as_json)
