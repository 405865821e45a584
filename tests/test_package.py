import ast
import subprocess
import sys
import zipfile
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

from tests.conftest import ROOT

PACKAGE = ROOT / "medprompt_dspy"
LAYERS = [
    "__main__",
    "cli",
    "__init__",  # The command uses the public names, as any other program would.
    "tuning",
    "studies",
    "report",
    "runs",
    "questions",
    "medprompt",
    "bootstrap",
    "metric",  # `correct` is the teleprompter's default.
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


def modules_in(package):
    """Each module's file, by its dotted name."""
    files = {".".join(file.relative_to(package.parent).with_suffix("").parts): file for file in package.rglob("*.py")}
    return {name.removesuffix(".__init__"): file for name, file in sorted(files.items())}


def nodes_in(file):
    return ast.walk(ast.parse(file.read_text(encoding="utf-8")))


def imports_in(package):
    """For each module, the package's modules that it imports, wherever and however it does."""
    modules = modules_in(package)
    imports = {}
    for module, file in modules.items():
        folder = ".".join(file.parent.relative_to(package.parent).parts)
        imported = set()
        for node in nodes_in(file):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), folder)
                names = (f"{source}.{alias.name}" for alias in node.names)
                imported.update(name if name in modules else source for name in names)
        imports[module] = imported & modules.keys()
    return imports


def layer_of(module):
    return module.split(".")[1] if "." in module else "__init__"


def unknown_layers(package):
    return {layer_of(module) for module in modules_in(package)} - set(LAYERS)


def upward_imports(package):
    return [
        f"{module} imports {target}"
        for module, imported in imports_in(package).items()
        for target in sorted(imported)
        if LAYERS.index(layer_of(target)) < LAYERS.index(layer_of(module))
    ]


def circle_in(package):
    try:
        TopologicalSorter(imports_in(package)).prepare()
    except CycleError as error:
        return error.args[1]
    return []


def shared_class_names(package):
    homes = defaultdict(list)
    for module, file in modules_in(package).items():
        for node in nodes_in(file):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    return {name: modules for name, modules in homes.items() if len(modules) > 1}


def test_every_folder_and_top_level_file_is_a_known_layer():
    assert unknown_layers(PACKAGE) == set()


def test_imports_point_down():
    # `program.tuning` gives a result that draws charts, so that one property reaches it by its public name.
    assert upward_imports(PACKAGE) == ["medprompt_dspy.voting.shuffle_vote imports medprompt_dspy"]


def test_no_files_import_each_other_in_a_circle():
    assert circle_in(PACKAGE) == []


def test_no_two_classes_share_a_name():
    assert shared_class_names(PACKAGE) == {}


def package_of(sources):
    for name, source in sources.items():
        file = Path("pkg", name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    return Path("pkg")


@pytest.mark.parametrize(
    "source",
    [
        "import pkg.runs.high",
        "import os, pkg.runs.high as high",
        "from pkg.runs import high",
        "from pkg.runs.high import name",
        "from ..runs import high",
        "def late():\n    import pkg.runs.high",
        "if TYPE_CHECKING:\n    from pkg.runs.high import name",
    ],
)
def test_the_checks_see_every_kind_of_import(source):
    package = package_of({"answers/low.py": source, "runs/high.py": "import pkg.answers.low"})
    assert upward_imports(package) == ["pkg.answers.low imports pkg.runs.high"]
    assert set(circle_in(package)) == {"pkg.answers.low", "pkg.runs.high"}


def test_the_checks_see_a_new_folder_a_new_file_and_a_second_class_of_one_name():
    package = package_of({"extras/new.py": "class Plan: ...", "helpers.py": "class Plan: ...", "errors.py": ""})
    assert unknown_layers(package) == {"extras", "helpers"}
    assert shared_class_names(package) == {"Plan": ["pkg.extras.new", "pkg.helpers"]}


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
