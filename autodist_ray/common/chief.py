"""Tells code whether it runs on the chief host."""

import os

# AutoDist's own convention: set to the host's address everywhere but on the chief.
WORKER_VARIABLE = "AUTODIST_WORKER"


def is_chief() -> bool:
    """True on the chief host, for all of its replicas, and on the driver."""
    return not os.environ.get(WORKER_VARIABLE)


class _ChiefFlag:
    """`is_chief()` as a constant: it asks again each time it is called, tested or compared."""

    def __call__(self) -> bool:
        return is_chief()

    __bool__ = __call__

    def __eq__(self, other: object) -> bool:
        return is_chief() == other

    def __hash__(self) -> int:
        return hash(is_chief())

    def __repr__(self) -> str:
        return repr(is_chief())


IS_AUTODIST_CHIEF = _ChiefFlag()
