"""Turning a function that is defined in a notebook, and the globals that it uses, into the source of a module."""

import ast
import contextlib
import inspect
import linecache
import re
import symtable
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from pipeline.errors import InputError


def build_module_source(function: Any) -> str:
    """Return the source of a module that defines `function` and, transitively, every global that it references.

    Raises InputError for a lambda, a closure, or a global that is neither importable, a definition nor a literal.
    """
    if not inspect.isfunction(function) or function.__name__ == "<lambda>" or function.__closure__:
        raise InputError(f"{function!r} must be a function that is defined with `def`, at the top of a cell or file.")
    statements: dict[str, str] = {}
    _add_statement(function.__name__, function, function.__globals__, statements)
    return "from __future__ import annotations\n\n" + "\n\n".join(filter(None, statements.values())) + "\n"


def _add_statement(name: str, value: Any, namespace: dict[str, Any], statements: dict[str, str]) -> None:
    """Add the source that binds `name` to `value` to `statements`, after that of its dependencies in `namespace`."""
    module_name, defined_name = getattr(value, "__module__", None), getattr(value, "__name__", name)
    if inspect.ismodule(value):
        source = f"import {value.__name__} as {name}"
    elif module_name != "__main__" and getattr(sys.modules.get(module_name or ""), defined_name, None) is value:
        source = f"from {module_name} import {defined_name} as {name}"
    elif inspect.isclass(value) or (inspect.isfunction(value) and defined_name != "<lambda>"):
        source = _get_definition_source(value)
        statements[name] = ""  # a placeholder that ends the recursion if the definition references itself
        symbol_table = symtable.symtable(f"from __future__ import annotations\n{source}", name, "exec")
        for global_name in _find_referenced_globals(symbol_table):
            if global_name in namespace and global_name not in statements:
                _add_statement(global_name, namespace[global_name], namespace, statements)
        if name != defined_name:
            source += f"\n{name} = {defined_name}"
        del statements[name]  # so that it is inserted after its dependencies
    elif _is_literal(value):
        source = f"{name} = {value!r}"
    else:
        raise InputError(
            f"Your function uses {name}, a {type(value).__name__}, which cannot be stored with its source. "
            "Create it inside the function, or define it with literals: numbers, strings and lists."
        )
    statements[name] = source


def _is_literal(value: Any) -> bool:
    """Return whether `repr(value)` is a Python literal that evaluates to `value`."""
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except ValueError, SyntaxError:
        return False


def _get_definition_source(definition: Any) -> str:
    """Return the dedented source of the function or class `definition`. Raises InputError if it cannot be found."""
    with contextlib.suppress(OSError):
        if inspect.isfunction(definition):
            return textwrap.dedent(inspect.getsource(definition))
        # `inspect` finds a class through its module's file, and a notebook has none. So look for it at its line number
        # in the cells of its methods, and then in all cells, newest first.
        methods = filter(inspect.isfunction, vars(definition).values())
        method_filenames = [method.__code__.co_filename for method in methods]
        module_filename = getattr(sys.modules[definition.__module__], "__file__", "")
        for filename in [*method_filenames, module_filename, *reversed(list(linecache.cache))]:
            lines = linecache.getlines(filename)[definition.__firstlineno__ - 1 :]
            if re.match(rf"(\s*@.*\n)*\s*class {definition.__name__}\b", "".join(lines)):
                return textwrap.dedent("".join(inspect.getblock(lines)))
    raise InputError(f"The source of {definition.__name__} cannot be found. Put it in a file, and import it.")


def _find_referenced_globals(scope: symtable.SymbolTable) -> Iterator[str]:
    """Yield the global names that `scope` and its nested scopes read."""
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for nested_scope in scope.get_children():
        yield from _find_referenced_globals(nested_scope)
