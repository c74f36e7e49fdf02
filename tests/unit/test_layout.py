"""The rules of docs/architecture.md about what may import what, and about private names."""

import ast
import re

import graphlib
import pytest

from autodist_ray.compat import registry
from tests.support.cluster import ROOT, run_python

PACKAGE = ROOT / "autodist_ray"
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.stem != "strategy_pb2"
}
LAYERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
# Of named tuples, of Python itself, and of our own objects.
NOT_OF_A_LIBRARY = set("_replace _asdict _fields _current_frames _exit _cluster _lossy _step _names_nccl".split())


def imports(module, with_types=True):
    for_types = (node for node in ast.walk(TREES[module]) if isinstance(node, ast.If))
    left_out = {each for node in for_types if ast.unparse(node.test) == "TYPE_CHECKING" for each in ast.walk(node)}
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("autodist_ray"):
            for alias in node.names if with_types or node not in left_out else ():
                name = f"{node.module}.{alias.name}".partition(".")[2]
                yield name if name in TREES or name.endswith("_pb2") else name.rpartition(".")[0] or "__init__"


def layer(module):
    top = module.partition(".")[0]
    return LAYERS.index("common" if top == "errors" else top if (PACKAGE / top).is_dir() else "api")


def test_imports_go_down_the_list_of_folders():
    assert sorted(LAYERS) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))
    assert [(module, used) for module in TREES for used in imports(module) if layer(used) < layer(module)] == []


def test_the_driver_takes_no_message_from_the_engine():
    """It runs two parts of the engine itself: to copy a trained model, and to repeat a step."""
    of_driver = [module for module in TREES if module.startswith("driver.")]
    used = {(module, each) for module in of_driver for each in imports(module) if each.startswith("runtime")}
    assert {module for module, each in used if each != "runtime.export"} == {"driver.distribute.replay"}


def test_no_imports_form_a_circle():
    """A rule of the compiler is called with the scope that runs it, so there the annotations name each other."""
    graph = {module: set(imports(module, with_types=not module.startswith("compiler."))) for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(TREES)


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg


def test_the_registry_lists_every_private_name_that_is_used():
    listed = set(re.findall(r"\w+", str(registry.ENTRIES))) | NOT_OF_A_LIBRARY
    for module, tree in TREES.items():
        names = {name for name in private_names(tree) if re.match("_[a-zA-Z]", name)}
        assert names <= listed or module == "autodist_engine.internals", (module, names - listed)


def test_private_modules_are_reached_only_through_the_registry():
    entries = [entry for own in registry.ENTRIES.values() for entry in own]
    listed = {path for entry in entries for path in entry["in"].split(" | ")}
    listed |= {f"{entry['in']}:{name}" for entry in entries for name in entry.get("uses", "").split()}
    for module, tree in TREES.items():
        for node in ast.walk(tree) if module != "autodist_engine.internals" else ():
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("private"):
                assert node.args[0].value in listed, module
            elif isinstance(node, ast.ImportFrom) and node.names[0].name != "RefBundle":  # That is only a type.
                assert not re.match(r"tensorflow\.python|keras\.src|ray\.(.*\.)?_|unittest", node.module), module


@pytest.mark.parametrize("folder", ["comm", "protocol"])
def test_what_the_driver_needs_of_a_host_does_not_import_tensorflow(folder):
    modules = [f"autodist_ray.{module}" for module in TREES if module.startswith(f"{folder}.")]
    assert run_python("-c", f"import sys, {', '.join(modules)}; print('tensorflow' in sys.modules)") == "False\n"
