"""The worker of a `function` service. The Python that runs this script need not have tallynode.

Usage: python _function.py FILE.py:NAME | MODULE:NAME
"""

import importlib
import importlib.util
import os
import sys
from types import ModuleType


def _load(name: str, path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main(target: str) -> None:
    # The worker API is loaded by its path. Adding its directory to sys.path instead would let
    # tallynode's libraries shadow those of the function's own environment.
    worker_api = _load("tallynode", os.path.join(os.path.dirname(__file__), "__init__.py"))
    worker_api._redirect_stdio()
    source, _, name = target.rpartition(":")
    if source.endswith(".py"):
        sys.path[0], file = os.path.split(os.path.abspath(source))
        module = _load(file.removesuffix(".py"), os.path.abspath(source))
    else:
        sys.path[0] = os.getcwd()
        module = importlib.import_module(source)
    worker_api.worker(getattr(module, name))


if __name__ == "__main__":
    main(sys.argv[1])
