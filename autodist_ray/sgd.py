"""RaySGD's TensorFlow API, on the built-in engine."""

from autodist_ray.api.raysgd import TFTrainer

__all__ = ["TFTrainable", "TFTrainer"]  # noqa: F822


def __getattr__(name: str) -> type:
    """Tune is an extra, so it is imported only for those who ask for the trainable."""
    if name != "TFTrainable":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from autodist_ray.api.tune import TFTrainable

    return TFTrainable
