import ast

from tests.helpers import ROOT

ORDER = ["errors", "failures", "shipped", "writing", "compat", "flags", "viz", "models", "data"]
ORDER += ["runs", "tasks", "engine", "inference", "analysis", "demo", "cli"]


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
        for path in (ROOT / "cmt_dense" / part).rglob("*.py")
        for imported in imported_parts(path)
    }
    assert ("engine", "data") in edges
    assert not {(a, b) for a, b in edges if ORDER.index(b) > ORDER.index(a)}
