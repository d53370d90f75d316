"""Patching a module when it is imported, or at once if it has been."""

import contextlib
import pkgutil
import sys
from importlib.machinery import PathFinder


@contextlib.contextmanager
def after_import(name, patcher):
    """`patcher` is `module:function`, and gives a context manager for the imported module."""
    with contextlib.ExitStack() as stack:

        def patch(module):
            stack.enter_context(pkgutil.resolve_name(patcher)(module))

        if name in sys.modules:
            patch(sys.modules[name])
        else:
            finder = _PatchingFinder(name, patch)
            sys.meta_path.insert(0, finder)
            stack.callback(sys.meta_path.remove, finder)
        yield


class _PatchingFinder:
    def __init__(self, name, patch):
        self._name, self._patch = name, patch

    def find_spec(self, name, path, target=None):
        if name != self._name or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            self._patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec
