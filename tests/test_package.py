import ast
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.conftest import ROOT

PACKAGE = ROOT / "medprompt_dspy"
LAYERS = [
    "cli",
    "tuning",
    "studies",
    "report",
    "runs",
    "questions",
    "medprompt",
    "bootstrap",
    "metric",
    "voting",
    "retrieval",
    "local",
    "prompts",
    "calls",
    "answers",
    "support",
    "dspy_compat",
    "concurrency",
    "errors",
]


def test_imports_point_down():
    for file in PACKAGE.rglob("*.py"):
        layer = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        modules = [node.module for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        imported = {module.split(".")[1] for module in modules if module.startswith("medprompt_dspy.")}
        assert layer not in LAYERS or imported <= set(LAYERS[LAYERS.index(layer) :]), file


def test_the_wheel_holds_the_whole_package_and_nothing_else():
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", ".", ROOT],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = (file for file in PACKAGE.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    assert packed == {file.relative_to(ROOT).as_posix() for file in files}
