"""Execute a user's model script, with its sibling modules importable."""

import ast
import contextlib
import importlib.util
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxadv.errors import InputError
from jaxadv.models.adapters import as_model

LIBRARY_DIRECTORIES = [
    Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")
]
# The directories of the scripts executed so far, in order.
_SCRIPT_DIRECTORIES: list[Path] = []


def build_from_script(
    script: Path, function_name: str, convert: Callable[[Any], Any] = as_model
) -> Any:
    """Execute `script`, call its function `function_name`, and return `convert(result)`."""
    spec = importlib.util.spec_from_file_location(f"jaxadv_user_{script.stem}", script)
    if not script.is_file() or spec is None or spec.loader is None:
        raise InputError(
            f"Found no file {script}; pass the path of an existing model script as file.py:build."
        )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with _isolate_sibling_imports(script.resolve(), function_name):
            spec.loader.exec_module(module)
            if not callable(build := getattr(module, function_name, None)):
                raise InputError(
                    f"{script} has no function {function_name}; pass FILE:FUNCTION, where "
                    "FUNCTION returns a model."
                )
            return convert(build())
    except InputError:
        raise
    except Exception as error:  # user code can raise any exception
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {frame.lineno}" for frame in frames if frame.filename == spec.origin]
        raise InputError(
            f"The model script {script} failed{''.join(lines[-1:])}: {error!r}"
        ) from error


@contextlib.contextmanager
def _isolate_sibling_imports(script: Path, function_name: str) -> Iterator[None]:
    """Resolve imports to the siblings of `script`, shadowing same-named `sys.modules` entries.

    On exit, restore the `sys.modules` entries that were shadowed.
    """
    directory = script.parent
    if directory not in _SCRIPT_DIRECTORIES:
        _SCRIPT_DIRECTORIES.append(directory)
    earlier_names = {
        name
        for earlier_directory in _SCRIPT_DIRECTORIES[: _SCRIPT_DIRECTORIES.index(directory)]
        for name in _list_importable_names(earlier_directory)
    }
    conflicts = {
        name
        for name in _list_importable_names(directory)
        if (
            _is_from_other_directory(sys.modules[name], directory)
            if name in sys.modules
            else name in earlier_names
        )
    }

    def pop_conflicting_modules() -> dict[str, ModuleType]:
        return {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if name.partition(".")[0] in conflicts
        }

    shadowed_modules, initial_names = pop_conflicting_modules(), set(sys.modules)
    sys.path.insert(0, str(directory))  # Python also prepends the directory of a main script
    importlib.invalidate_caches()
    try:
        yield
        files = (
            getattr(sys.modules[name], "__file__", None)
            for name in set(sys.modules) - initial_names
        )
        siblings = [Path(file) for file in files if file and Path(file).is_relative_to(directory)]
        for file in [script, *siblings] if conflicts else []:
            if deferred_conflicts := conflicts & _find_deferred_imports(
                file, function_name if file == script else None
            ):
                raise InputError(
                    f"{file.name} imports {min(deferred_conflicts)} inside a function, and another "
                    "directory has a module with the same name; move the import to module level."
                )
    finally:
        pop_conflicting_modules()
        sys.modules.update(shadowed_modules)
        sys.path.remove(str(directory))
        if str(directory) not in sys.path:  # imports inside functions run after this block exits
            sys.path.append(str(directory))


def _list_importable_names(directory: Path) -> set[str]:
    """Return the top-level module names in `directory`, including namespace packages."""
    packages = {file.parent.name for file in directory.glob("*/*.py")}
    return {module.name for module in pkgutil.iter_modules([str(directory)])} | packages


def _is_from_other_directory(module: ModuleType, directory: Path) -> bool:
    """Return whether `module` is user code, not an installed library, from outside `directory`."""
    paths = getattr(module, "__path__", None) or filter(None, [getattr(module, "__file__", None)])
    return module.__name__ not in ("jaxadv", "__main__") and any(
        path.parent != directory and not any(map(path.is_relative_to, LIBRARY_DIRECTORIES))
        for path in (Path(path).resolve() for path in paths)
    )


def _find_deferred_imports(file: Path, excluded_function: str | None) -> set[str]:
    """Return the top-level names imported in functions of `file`, except `excluded_function`."""
    if file.suffix != ".py":
        return set()
    functions = (
        node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.FunctionDef)
    )
    nodes = [
        node
        for function in functions
        if function.name != excluded_function
        for node in ast.walk(function)
    ]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}
