"""The user's model: calls its creator, finds its variables and tables, and copies it between processes."""
