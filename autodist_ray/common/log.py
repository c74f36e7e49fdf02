"""The logger for all that the package tells its users."""

import logging
import sys

logger = logging.getLogger("autodist_ray")


def announce(text: str) -> None:
    """Log it as `INFO`, and print it where nobody would see that and nobody has set the logger's level."""
    logger.info(text)
    if logger.level == logging.NOTSET and not logger.isEnabledFor(logging.INFO):
        print(f"autodist_ray: {text}", file=sys.stderr, flush=True)
