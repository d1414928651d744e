"""The worker of a `function` service. The Python that runs this script need not have tallynode.

Usage: python _function.py FILE.py:NAME | MODULE:NAME [typed]

The function's module is given what it would have if it were run by hand.
"""

import ast
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

# Python trusts cached bytecode if the source has the same size and the same time in whole seconds.
# A cache could therefore bring back old code after a quick edit and a reload.
sys.dont_write_bytecode = True

_function_module_name = ""


def _load(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# The worker API is loaded by its path. Adding its directory to sys.path instead would let
# tallynode's libraries shadow those of the function's own environment. This is outside `main`,
# because each process that multiprocessing spawns imports this script and needs the API too.
_worker_api = _load("tallynode", Path(__file__).with_name("__init__.py"))


def __getattr__(name: str) -> object:
    """Find a class that was pickled as `__main__.NAME` while the function's file ran by hand."""
    if name.startswith("__") or _function_module_name not in sys.modules:
        raise AttributeError(name)
    return getattr(sys.modules[_function_module_name], name)


def _relative_import_depth(path: Path) -> int:
    """Return how many packages must surround the file for its relative imports to work."""
    nodes = ast.walk(ast.parse(path.read_bytes(), str(path)))
    return max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)


def _import_file(path: Path) -> ModuleType:
    """Import a file as `python FILE` would, or as `python -m` would if it has relative imports."""
    global _function_module_name
    depth = _relative_import_depth(path)
    root = path.parents[min(depth, len(path.parents) - 1)]
    while root != root.parent and os.path.exists(root / "__init__.py"):
        root = root.parent
    sys.argv = [str(path)]
    if depth:
        sys.path[:1] = str(root), str(path.parent)
        _function_module_name = ".".join(path.relative_to(root).with_suffix("").parts)
        return importlib.import_module(_function_module_name)
    sys.path[0] = str(path.parent)
    sys.path.append(str(root))  # A file inside a package may import that package by its name.
    _function_module_name = path.stem
    return _load(path.stem, path)


def _import_module(name: str) -> ModuleType:
    global _function_module_name
    sys.argv, sys.path[0], _function_module_name = [name], os.getcwd(), name
    return importlib.import_module(name)


def main(target: str, is_typed: bool) -> None:
    _worker_api._redirect_stdio()
    source, _, name = target.rpartition(":")
    is_file = source.endswith(".py")
    module = _import_file(Path(os.path.abspath(source))) if is_file else _import_module(source)
    if not is_typed:
        _worker_api.worker(getattr(module, name))
        return
    describing = _load("tallynode._typed", Path(__file__).with_name("_typed.py"))
    typed = describing.TypedFunction(getattr(module, name))
    _worker_api._Server(typed.as_run(), {"schema": lambda task: typed.schema}, None).serve()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:] == ["typed"])
