"""How each op can run on slices or on partial sums. Importing this registers every rule. Start at `registry.py`."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
