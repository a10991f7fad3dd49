"""Modules import no higher layer, the lower layers work without torch, and the wheel is complete."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"__version__", "action_space", "errors", "registry", "types"},
    {"utils"},
    {"backbones", "kinematics"},
    {"config"},
    {"codec", "monitoring"},
    {"compatibility"},
    {"checkpoints.manifest"},  # Only JSON, which the data pipeline reads for provenance
    {"data", "envs", "control", "cameras"},
    {"kernels"},
    {"model"},
    {"checkpoints", "robots", "serving"},
    {"inference"},
    {"policies"},
    {"evaluation"},
    {"training", "interop", "viz"},
    {"api", "conformance", "deployment", "ablation", "bench", "experiments"},
    {"demo"},
]
TORCH_FREE_LAYERS = ("robots", "serving", "policies", "evaluation", "api", "experiments")
LAYER_INDICES = {part: level for level, parts in enumerate(LAYERS) for part in parts}
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file
    for file in sorted(ROOT.glob("acot/**/*.py"))
    if file.name != "__init__.py"
}


def get_layer_name(module):
    """The entry of LAYERS that contains `module`. A name outside acot is its own, topmost layer."""
    parts = module.removeprefix("acot.").split(".")
    return name if (name := ".".join(parts[:2])) in LAYER_INDICES else parts[0]


def iter_imported_layers(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (base + alias.name for alias in node.names)
            yield from (get_layer_name(name) for name in names if name.startswith("acot"))


def test_modules_import_no_higher_layer():
    upward_imports = [
        (module, layer)
        for module, file in MODULES.items()
        for layer in iter_imported_layers(file)
        if LAYER_INDICES.get(layer, len(LAYERS)) > LAYER_INDICES[get_layer_name(module)]
    ]
    # Policy and Limits name higher types, which are imported only for type checking.
    assert sorted(upward_imports) == [
        ("acot.types", name) for name in ("compatibility", "kinematics", "monitoring")
    ]


@pytest.mark.parametrize(
    ("modules", "heavy_module"),
    [
        (
            [
                name
                for name in MODULES
                if LAYER_INDICES[layer := get_layer_name(name)] <= LAYER_INDICES["data"]
                or layer in TORCH_FREE_LAYERS
            ],
            "torch",
        ),
        (["acot_cli.main"], "numpy"),
    ],
)
def test_lower_layers_avoid_heavy_imports(modules, heavy_module):
    program = f"import sys, {', '.join(modules)}; sys.exit({heavy_module!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_wheel_contains_every_source_file(tmp_path):
    for directory in ("acot", "acot_cli", "templates"):
        shutil.copytree(ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert expected <= {name.replace("acot_templates/", "templates/") for name in wheel.namelist()}
