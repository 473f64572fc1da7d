import ast
import re

from cmt_dense.tasks import TASKS
from tests.helpers import ROOT

ORDER = [
    "errors",
    "failures",
    "shipped",
    "writing",
    "checkpoint_files",
    "compat",
    "flags",
    "console",
    "viz",
]
ORDER += ["kernels", "models", "data", "runs", "tasks", "engine", "inference", "analysis"]
ORDER += ["inspection", "demo", "cli"]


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
    assert {("engine", "data"), ("shipped", "errors")} <= edges
    assert not {(a, b) for a, b in edges if ORDER.index(b) > ORDER.index(a)}


def test_every_part_has_a_place_in_the_order():
    parts = {path.stem for path in (ROOT / "cmt_dense").iterdir()} - {"weights"}  # holds no code
    assert {part for part in parts if not part.startswith(("_", "py"))} == {*ORDER}


def test_nothing_outside_the_tasks_asks_which_task_it_has():
    names = {task.name for task in TASKS} | {type(task).__name__ for task in TASKS}
    asking = [
        f"{path}:{node.lineno}"
        for path in (ROOT / "cmt_dense").rglob("*.py")
        if "tasks" not in path.relative_to(ROOT).parts
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Compare | ast.Match)
        or getattr(getattr(node, "func", 0), "id", 0) == "isinstance"
        if names & {*re.findall(r"\w+", ast.unparse(node))}
    ]
    assert asking == []
