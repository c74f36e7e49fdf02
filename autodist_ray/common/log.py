"""The logger for all that the package tells its users."""

import logging

logger = logging.getLogger("autodist_ray")
