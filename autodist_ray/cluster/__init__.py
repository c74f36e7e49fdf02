"""Ray's side of a run: choosing hosts, reserving them, and starting and watching their runners."""
