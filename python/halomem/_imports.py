"""Acting on a module as soon as somebody else imports it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Call `action` with the module `name` once it is imported, which may be now."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder(MetaPathFinder):
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self.name = name
        self.action = action
        self.searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(self, spec, spec.loader)
        return spec


class _Loader(Loader):
    """Runs the real loader, then removes the finder and calls its action.

    The finder stays until then, since libraries may look a module up without importing it.
    """

    def __init__(self, finder: _Finder, spec: ModuleSpec, real: Loader) -> None:
        self.finder = finder
        self.spec = spec
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self.spec.loader = self.real
        self.real.exec_module(module)
        # Make a new list, since an import further up the stack may be iterating over the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self.finder]
        self.finder.action(module)
