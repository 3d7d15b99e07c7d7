"""Installs the import hook at a Python start. `_site/sitecustomize.py` and the two .pth files run this.

Importing `fatops` would load NumPy and the native library into every unrelated program. So the hook's modules are
entered in `sys.modules` by hand, where the package finds them if it is imported later.
"""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader


def _load(stem: str) -> None:
    name = f"fatops.dropin.{stem}"
    if name not in sys.modules:
        file = os.path.join(os.path.dirname(__file__), f"{stem}.py")
        loader = SourceFileLoader(name, file)
        module = type(sys)(name)
        module.__file__, module.__spec__ = file, ModuleSpec(name, loader, origin=file)
        loader.exec_module(module)
        sys.modules[name] = module


for _stem in ("_names", "_choices", "_originals", "_loaders", "_builds", "_hook"):
    _load(_stem)
sys.modules["fatops.dropin._hook"].FINDER.install()
