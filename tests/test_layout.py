import ast
import re

import pytest

from cmt_dense.tasks import TASKS
from tests.helpers import ROOT

ORDER = ["errors", "shipped", "files", "run_files", "compat", "options", "console", "media", "viz"]
ORDER += ["structures", "kernels", "models", "data", "runs", "postprocessing", "tasks"]
ORDER += ["inference", "serving", "runner"]
ORDER += ["training", "analysis", "evaluation", "demo", "cli"]
# Tasks are told apart here, and the kinds of labels, which `check` needs without PyTorch.
MAY_ASK = ("tasks/", "data/discovery.py")
NAMES = {type(task).__name__ for task in TASKS}
NAMES |= {task.prediction.__name__ for task in TASKS} | {"OBJECTS", "MASKS", "CLASSES"}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package, *rest = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if package == "cmt_dense" and rest and rest[0] in ORDER:
                    yield rest[0]


def test_imports_run_one_way():
    edges = {
        (part, imported)
        for part in ORDER
        for path in (*ROOT.glob(f"cmt_dense/{part}/**/*.py"), *ROOT.glob(f"cmt_dense/{part}.py"))
        for imported in imported_parts(path)
    }
    assert {("training", "data"), ("shipped", "errors")} <= edges
    assert not {(a, b) for a, b in edges if ORDER.index(b) > ORDER.index(a)}


def test_every_part_has_a_place_in_the_order():
    parts = {path.stem for path in (ROOT / "cmt_dense").iterdir()} - {"weights"}  # holds no code
    assert {part for part in parts if not part.startswith(("_", "py"))} == {*ORDER}


def branches_on_the_task(source):
    """The lines whose condition names a task, or reads a plain attribute of one."""
    for node in ast.walk(ast.parse(source)):
        conditions = [getattr(node, "test", None), getattr(node, "subject", None)]
        conditions += getattr(node, "ifs", [])
        is_isinstance = getattr(getattr(node, "func", None), "id", None) == "isinstance"
        if isinstance(node, ast.Compare | ast.BoolOp) or is_isinstance:
            conditions.append(node)
        for condition in filter(None, conditions):
            text = ast.unparse(condition)
            parts = list(ast.walk(condition))
            names = {part.id for part in parts if isinstance(part, ast.Name)}
            strings = {part.value for part in parts if isinstance(part, ast.Constant)}
            attribute = re.search(r"\btask(_of\([\w.]+\))?\.\w+\b(?!\()", text)
            if attribute or names & NAMES or strings & {task.name for task in TASKS}:
                yield node.lineno if hasattr(node, "lineno") else node.target.lineno


@pytest.mark.parametrize(
    "source",
    [
        "if task.is_dense: pass",
        "x = 1 if self.trained.task.writes_masks else 2",
        "x = [y for y in z if task_of(cfg).has_threshold]",
        "x = kind is MASKS",
        "x = name == 'semantic'",
        "x = isinstance(found, Segmentation)",
    ],
)
def test_a_branch_on_the_task_is_seen(source):
    assert list(branches_on_the_task(source))


def test_nothing_outside_the_tasks_asks_which_task_it_has():
    package = ROOT / "cmt_dense"
    asking = {
        f"{path}:{line}"
        for path in package.rglob("*.py")
        if not path.relative_to(package).as_posix().startswith(MAY_ASK)
        for line in branches_on_the_task(path.read_bytes())
    }
    assert asking == set()
    # A switch on a task would be read somewhere, as a factor or an index if not in a condition.
    members = [getattr(task, name) for task in TASKS for name in dir(task) if name[0] != "_"]
    assert bool not in map(type, members)
