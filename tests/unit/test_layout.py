"""The rules of docs/architecture.md about what may live where."""

import ast

from tests.support.cluster import ROOT, run_python

PACKAGE = ROOT / "autodist_ray"
# Of named tuples, and of Python itself.
NOT_OF_A_LIBRARY = {"_replace", "_asdict", "_fields", "_current_frames"}


def private_names(path):
    tree = ast.parse(path.read_text())
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)} | NOT_OF_A_LIBRARY
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("tensorflow.python", "keras.src")):
            yield node.module
        elif isinstance(node, ast.Attribute) and node.attr not in own:
            is_private = node.attr in ("__internal__", "src") or (node.attr[0] == "_" and node.attr[1] != "_")
            if is_private and ast.unparse(node.value) not in ("self", "cls"):
                yield node.attr


def test_private_names_of_tensorflow_and_keras_are_only_in_compat():
    paths = [*(PACKAGE / "engine/builtin").rglob("*.py"), *(PACKAGE / "compiler").rglob("*.py"), *PACKAGE.glob("*.py")]
    paths += [path for folder in ("fit", "driver", "keras_calls") for path in (PACKAGE / folder).glob("*.py")]
    users = {path.parent.name for path in paths if list(private_names(path))}
    assert users == {"compat"}


def test_comm_imports_neither_tensorflow_nor_the_cost_model():
    modules = [f"autodist_ray.comm.{path.stem}" for path in (PACKAGE / "comm").glob("[a-z]*.py")]
    assert run_python("-c", f"import sys, {', '.join(modules)}; print('tensorflow' in sys.modules)") == "False\n"
    for path in (PACKAGE / "comm").glob("*.py"):
        assert "autodist_ray.strategy" not in path.read_text()
