"""Everything that talks to Ray: finding hosts, reserving them, shipping code, watching runners."""
