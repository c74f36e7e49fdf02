"""The names by which a finished graph tells the engine's own ops from the user's."""

SYNC = "autodist_sync"
"""The scope of an optimizer call: the exchange and the update."""
SEND = "autodist_send"
"""An op that sends gradients and waits for nothing."""
ROWS = "autodist_rows"
"""The scope of a lookup in a table that is elsewhere."""
