"""Rejecting a custom model that has its own loss, optimizer or training step, which the training loop would ignore.

An override is described by a phrase for the error message: "is compiled", or one such as "overrides train_step".
"""

import ast
import inspect
import textwrap
from collections.abc import Iterable
from typing import Any

from pipeline.errors import InputError

_IGNORED_METHODS = ("fit", "make_train_function", "train_step", "test_step", "predict_step", "compute_loss")
_COMPILED_PHRASE = "is compiled"


def find_model_override(model: Any) -> str | None:
    """Return a phrase for what the Keras `model` defines that training would ignore, or None."""
    return _find_method_override([model, *type(model).__mro__]) or (_COMPILED_PHRASE if model.compiled else None)


def find_source_override(function: Any) -> str | None:
    """Return what `find_model_override` would, by static analysis of the `function` that builds the model.

    This needs no data, so it runs before any trial. It follows only unconditional statements; anything that it misses
    is detected when the model is built.
    """
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except TypeError, OSError, SyntaxError:
        return None
    if not isinstance(definition, ast.FunctionDef):
        return None
    override_by_variable: dict[str, str | None] = {}
    for statement in definition.body:
        match statement:
            case ast.Assign([ast.Name(variable)], expression):
                override_by_variable[variable] = _find_class_override(expression, function)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(variable), "compile"))):
                override_by_variable[variable] = override_by_variable.get(variable) or _COMPILED_PHRASE
            case ast.Return(ast.Name(variable)):
                return override_by_variable.get(variable)
            case ast.Return(ast.Call() as expression):
                return _find_class_override(expression, function)
            case ast.If() | ast.For() | ast.While() | ast.With() | ast.Try() | ast.Match():
                if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
                    break
                for node in ast.walk(statement):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        override_by_variable.pop(node.id, None)
    return None


def require_no_override(target: str, override: str | None) -> None:
    """Raise InputError for the model function `target` if `override` is a phrase and not None."""
    if override:
        raise InputError(
            f"model._target_={target} returns a model that {override}. Training uses its own loop, and would ignore "
            "that. Return an uncompiled model with Keras's own training methods, and set model.loss, optimizer=NAME "
            "and optimizer.learning_rate instead. A layer can add a term to the loss with add_loss."
        )


def _find_class_override(expression: ast.expr, function: Any) -> str | None:
    """Return the override of the class that `expression` instantiates, if that class is a global of `function`."""
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    callee = namespace.get(ast.unparse(expression.func)) if isinstance(expression, ast.Call) else None
    return _find_method_override(callee.__mro__) if inspect.isclass(callee) else None


def _find_method_override(owners: Iterable[Any]) -> str | None:
    """Return a phrase for the `_IGNORED_METHODS` that `owners` (classes or instances) define outside Keras."""
    user_owners = [owner for owner in owners if not (inspect.isclass(owner) and owner.__module__.startswith("keras."))]
    method_names = [name for name in _IGNORED_METHODS if any(name in vars(owner) for owner in user_owners)]
    return f"overrides {' and '.join(method_names)}" if method_names else None
