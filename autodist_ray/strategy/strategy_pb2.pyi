# The generated module makes its classes as it is imported, so a type checker cannot see them.
from typing import Any

def __getattr__(name: str) -> Any: ...
