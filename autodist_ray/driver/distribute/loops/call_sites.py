"""Reads the script's source around a call, to tell whether anything could show that the call did not wait.

    loss = step(x, y)
    if number % 100 == 0:
        print(f"{loss:.3f}")

Here nothing could. Where there is no source, or the source is not understood, the call waits.
"""

from __future__ import annotations

import ast
import functools
import linecache
from types import CodeType
from typing import Iterator, NamedTuple

import tensorflow as tf

from autodist_ray.compat.functions import FunctionCall
from autodist_ray.compiler.ir import Nest
from autodist_ray.driver.distribute.notices import users_frames

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_READERS = frozenset(["float", "int", "str", "print", "format"])
_CATCHERS = frozenset(["suppress", "raises", "assertRaises", "assertRaisesRegex"])


class Site(NamedTuple):
    """A statement that is one call, whose result is dropped, or is given names that are only ever read as numbers."""

    callee: CodeType
    names: int | None
    """0 if it is dropped, and None for one name. Otherwise it is unpacked into so many."""


def need_not_wait(call: FunctionCall, structure: Nest) -> bool:
    """`structure` is that of its result."""
    frames = list(users_frames(call.frame))
    if not frames or any(may_catch(frame.f_code, frame.f_lineno) for frame in frames):
        return False
    if structure is None:
        return True
    caller = frames[0]
    site = site_at(caller.f_code, caller.f_lineno)
    if site is None or eval(site.callee, caller.f_globals, caller.f_locals) is not call.function:
        return False
    if site.names is None:
        return isinstance(structure, tf.Tensor)
    is_flat = isinstance(structure, (tuple, list)) and all(isinstance(each, tf.Tensor) for each in structure)
    return is_flat or not site.names


@functools.lru_cache(maxsize=1024)
def may_catch(code: CodeType, line: int) -> bool:
    """Whether an error on that line could be caught in its function. It must then be raised by its own call."""
    tree = _tree_of(code)
    for node in _around(tree, line) if tree else ():
        is_for_interrupts = lambda handler: getattr(handler.type, "id", None) == "KeyboardInterrupt"
        if not all(map(is_for_interrupts, getattr(node, "handlers", ()))):
            return True
        if isinstance(node, ast.With) and any(_last_name(item.context_expr) in _CATCHERS for item in node.items):
            return True
    return tree is None


@functools.lru_cache(maxsize=1024)
def site_at(code: CodeType, line: int) -> Site | None:
    tree = _tree_of(code)
    around = list(_around(tree, line)) if tree else []
    statements = [node for node in around if isinstance(node, ast.stmt) and not hasattr(node, "body")]
    if len(statements) != 1 or not isinstance(statements[0], (ast.Expr, ast.Assign)):
        return None
    statement, call = statements[0], statements[0].value
    if not (isinstance(call, ast.Call) and _is_dotted(call.func)):
        return None
    calls = {
        each for node in around if not hasattr(node, "body") for each in ast.walk(node) if isinstance(each, ast.Call)
    }
    if sum(ast.dump(each.func) == ast.dump(call.func) for each in calls) > 1:
        return None
    callee = compile(ast.Expression(call.func), code.co_filename, "eval")
    if isinstance(statement, ast.Expr):
        return Site(callee, 0)
    target, scope = statement.targets[0], [tree, *(node for node in around if isinstance(node, _SCOPES))][-1]
    names = target.elts if isinstance(target, ast.Tuple) else [target]
    is_plain = lambda name: isinstance(name, ast.Name) and scope is not None and _is_only_shown(name.id, scope)
    if len(statement.targets) > 1 or not all(map(is_plain, names)):
        return None
    return Site(callee, len(names) if isinstance(target, ast.Tuple) else None)


@functools.lru_cache(maxsize=64)
def _tree_of(code: CodeType) -> ast.Module | None:
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return None
    return tree if tree.body else None


def _around(tree: ast.AST, line: int) -> Iterator[ast.AST]:
    """The outermost first."""
    return (
        node for node in ast.walk(tree) if getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0)
    )


def _is_dotted(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_dotted(node.value))


def _last_name(node: ast.AST) -> str | None:
    """Of what a call calls."""
    callee = node.func if isinstance(node, ast.Call) else None
    return getattr(callee, "attr", None) or getattr(callee, "id", None)


def _is_only_shown(name: str, scope: ast.AST, parent: ast.AST | None = None) -> bool:
    """Whether all uses of a variable in a scope are among those that `Later` has."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, (ast.Global, ast.Nonlocal)) and name in node.names:
            return False
        if isinstance(node, ast.Name) and node.id == name:
            is_read = isinstance(node.ctx, ast.Load) or isinstance(scope, ast.AugAssign)
            if is_read and not _shows(node, scope, parent):
                return False
        elif not (_has_its_own(name, node) or _is_only_shown(name, node, scope)):
            return False
    return True


def _has_its_own(name: str, node: ast.AST) -> bool:
    """Whether it is a function in which the name is a local variable."""
    if not isinstance(node, _SCOPES):
        return False
    shares = any(name in each.names for each in ast.walk(node) if isinstance(each, (ast.Global, ast.Nonlocal)))
    return not shares and _binds(name, node)


def _binds(name: str, scope: ast.AST) -> bool:
    for node in ast.iter_child_nodes(scope):
        is_stored = isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
        if is_stored or (isinstance(node, ast.arg) and node.arg == name):
            return True
        if not isinstance(node, (*_SCOPES, ast.ClassDef, ast.comprehension)) and _binds(name, node):
            return True
    return False


def _shows(use: ast.Name, parent: ast.AST, grandparent: ast.AST | None) -> bool:
    if isinstance(parent, ast.Attribute):
        return parent.attr == "numpy"
    if isinstance(parent, ast.Call):
        is_builtin = isinstance(parent.func, ast.Name) and parent.func.id in _READERS
        is_of_text = isinstance(parent.func, ast.Attribute) and isinstance(parent.func.value, ast.Constant)
        return use in parent.args and (is_builtin or (is_of_text and _last_name(parent) == "format"))
    formatting = grandparent if isinstance(parent, ast.Tuple) else parent
    if isinstance(formatting, ast.BinOp) and isinstance(formatting.left, ast.Constant):
        return isinstance(formatting.op, ast.Mod) and isinstance(formatting.left.value, str)
    return isinstance(parent, ast.FormattedValue)
