"""How means become weights."""
