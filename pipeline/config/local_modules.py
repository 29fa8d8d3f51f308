"""The local modules that a user's function depends on, found by static analysis of their imports."""

import ast
import csv
import functools
import hashlib
import importlib.util
import inspect
import pkgutil
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.system.files import hash_json

_CONDITIONS_FALSE_ON_IMPORT = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


@dataclass(frozen=True)
class ModuleSource:
    """A module's dotted name, its file, and that file's content when it was read."""

    name: str
    path: Path
    content: bytes

    @property
    def relative_path(self) -> PurePosixPath:
        """The file's path relative to its entry of `sys.path`."""
        parts = self.name.split(".")
        return PurePosixPath(*(parts if self.path.stem == "__init__" else parts[:-1]), self.path.name)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @functools.cached_property
    def syntax_tree(self) -> ast.Module | None:
        """The parsed content, or None for a compiled extension or invalid source."""
        with suppress(SyntaxError, ValueError):
            return ast.parse(self.content)
        return None


@dataclass(frozen=True)
class FunctionSources:
    """The source files on which a user's function depends."""

    defining_module: ModuleSource | None  # local or installed; None if it has no file
    local_modules: list[ModuleSource]  # sorted by name; includes the defining module if that is local

    @property
    def modules(self) -> list[ModuleSource]:
        """The defining module and the local modules, without duplicates."""
        return list({module.name: module for module in [self.defining_module, *self.local_modules] if module}.values())

    @property
    def sha256(self) -> str:
        """The hash of all modules, independent of their directory. For a single module it is the hash of its file."""
        # An `__init__.py` without statements only marks a package.
        modules = [module for module in self.modules if not _is_empty_module(module.syntax_tree)]
        return modules[0].sha256 if len(modules) == 1 else hash_json({module.name: module.sha256 for module in modules})


def collect_sources(target: str, function: Any) -> FunctionSources:
    """Read the source of `function`, which was imported as `target`, and of every local module that it may import."""
    defining_name = getattr(inspect.getmodule(function), "__name__", target)
    pending_names, visited_names, local_modules = [target, defining_name], set(), {}
    while pending_names:
        if (name := pending_names.pop()) in visited_names or not name:
            continue
        visited_names.add(name)
        pending_names.append(name.rpartition(".")[0])  # importing a module executes its packages
        if (module := _read_module(name, local_only=True)) is not None:
            local_modules[name] = module
            if module.syntax_tree:
                pending_names += _find_imports(module.syntax_tree, ".".join(module.relative_path.parts[:-1]))
    defining_module = local_modules.get(defining_name) or _read_module(defining_name, local_only=False)
    return FunctionSources(defining_module, [local_modules[name] for name in sorted(local_modules)])


def _is_empty_module(syntax_tree: ast.Module | None) -> bool:
    """Return whether `syntax_tree` has no statement other than a docstring."""
    return syntax_tree is not None and len(syntax_tree.body) == (ast.get_docstring(syntax_tree) is not None)


def _read_module(name: str, *, local_only: bool) -> ModuleSource | None:
    """Return the source of the module `name`, or None if it has no file or, with `local_only`, is installed."""
    spec = _find_module_spec(name)
    if not (spec and spec.has_location and spec.origin and (path := Path(spec.origin)).is_file()):
        return None
    return None if local_only and _is_installed(name, path) else ModuleSource(name, path, path.read_bytes())


def _find_module_spec(name: str) -> ModuleSpec | None:
    """Return the spec of the module `name`, or None. Unlike `importlib.util.find_spec`, this executes no package."""
    if not (package := name.rpartition(".")[0]):
        with suppress(ValueError):  # a module without a spec, such as `__main__`
            return importlib.util.find_spec(name)
        return None
    finders = filter(None, map(pkgutil.get_importer, _get_package_directories(package)))
    return next(filter(None, (finder.find_spec(name) for finder in finders)), None)


def _get_package_directories(package: str) -> list[str]:
    """Return the `__path__` that `package` would have, which is empty if it is not a package."""
    return list(getattr(_find_module_spec(package), "submodule_search_locations", None) or [])


def _is_installed(name: str, path: Path) -> bool:
    """Return whether the module `name` at `path` is part of densesweep, the standard library or an installed package.

    An editable install counts as local, since its files are edited like those of any local module.
    """
    import_root = path.parents[name.count(".") + (path.stem == "__init__")]
    return (
        name.partition(".")[0] == "pipeline"
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or not {"site-packages", "dist-packages"}.isdisjoint(import_root.parts)
        or path.relative_to(import_root).as_posix() in _read_installed_files(import_root)
    )


@functools.cache
def _read_installed_files(directory: Path) -> set[str]:
    """Return the relative paths of the files that `pip install --target` has put into `directory`."""
    record_files = (path.read_text("utf-8").splitlines() for path in directory.glob("*.dist-info/RECORD"))
    return {row[0] for lines in record_files for row in csv.reader(lines) if row}


def _find_imports(node: ast.AST, package: str) -> Iterator[str]:
    """Yield each absolute name that code in `package` may import under `node`. Some are attributes, not modules."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.If() if ast.unparse(node.test) in _CONDITIONS_FALSE_ON_IMPORT:
            children = list(node.orelse)
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            module_name = _resolve_module_name("." * node.level + (node.module or ""), package)
            yield module_name
            for alias in node.names:
                yield from _list_submodules(module_name) if alias.name == "*" else [f"{module_name}.{alias.name}"]
        case ast.Call() if node.args and ast.unparse(node.func).endswith(("import_module", "__import__")):
            match node.args[0]:
                case ast.Constant(str(name)):
                    yield _resolve_module_name(name, package)
                case ast.JoinedStr([ast.Constant(str(prefix)), *_]) | ast.BinOp(ast.Constant(str(prefix))):
                    if "." in prefix:  # as in f"blocks.{kind}"
                        yield from _list_submodules(_resolve_module_name(prefix.rpartition(".")[0] or ".", package))
    for child in children:
        yield from _find_imports(child, package)


def _resolve_module_name(name: str, package: str) -> str:
    """Return the absolute form of `name` as imported from `package`, or "" for a relative import that would fail."""
    with suppress(ImportError):
        return importlib.util.resolve_name(name, package)
    return ""


def _list_submodules(package: str) -> list[str]:
    """Return the absolute names of the direct submodules of `package`, without importing it."""
    return [module.name for module in pkgutil.iter_modules(_get_package_directories(package), f"{package}.")]
