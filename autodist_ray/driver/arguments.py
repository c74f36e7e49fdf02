"""Checks a trainer's arguments and packs them for the hosts, before anything starts."""

from __future__ import annotations

import importlib.metadata
import secrets
import sys
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence, Union, cast

from autodist_ray import strategy
from autodist_ray.autodist_engine.faults import refuse_additions
from autodist_ray.cluster.config import Failure, FailureConfig, Scaling, ScalingConfig, Statistics, as_scaling
from autodist_ray.cluster.hosts import Replicas, Wanted
from autodist_ray.cluster.placement import Patience
from autodist_ray.common import checks
from autodist_ray.errors import ConfigError, UnsupportedError
from autodist_ray.protocol.job import Code, Job, ModelCreator, Models, creator_parameters, takes_context
from autodist_ray.shipping.packing import pack
from autodist_ray.shipping.settings import Settings
from autodist_ray.strategy import Auto, Strategy, StrategyBuilder
from autodist_ray.strategy.plan import implied_resources

if TYPE_CHECKING:
    from ray.data import Dataset

BUILTIN, AUTODIST = "builtin", "autodist"
Builder = Union[StrategyBuilder, Strategy, None]
"""One of AutoDist's own will do too."""
_CREATORS = ("model_creator", "data_creator", "validation_data_creator")


def has_old_tensorflow() -> bool:
    try:
        major, minor = importlib.metadata.version("tensorflow").split(".")[:2]
    except importlib.metadata.PackageNotFoundError:
        return False
    return (int(major), int(minor)) < (2, 16)


def as_builder(value: Builder | str) -> Builder:
    """A builder may be given by its name."""
    if not isinstance(value, str):
        return value
    kinds = {name: getattr(strategy, name) for name in strategy.__all__}
    names = [n for n, kind in kinds.items() if kind is not strategy.StrategyBuilder and hasattr(kind, "build")]
    if value not in names:
        raise ConfigError(f"Unknown strategy_builder {value!r}. {checks.suggestion(value, names)}")
    return kinds[value]()


def choose_engine(builder: Builder) -> tuple[str, Builder, Strategy | None]:
    """The engine, then the builder or else the ready strategy."""
    if builder is None and not has_old_tensorflow():
        builder = Auto()
    if isinstance(builder, type):
        raise ConfigError(f"strategy_builder must be an instance: write {builder.__name__}(), with the brackets.")
    if builder is None or any(kind.__module__.startswith("autodist.") for kind in type(builder).__mro__):
        require_autodist()
        is_ready = builder is not None and not hasattr(builder, "build")
        if not is_ready:
            return AUTODIST, builder, None
        from autodist_ray.autodist_engine.internals import strategy_bytes

        return AUTODIST, None, Strategy.from_bytes(strategy_bytes(builder))
    if not isinstance(builder, Strategy) and not callable(getattr(builder, "build", None)):
        raise ConfigError(
            f"strategy_builder must be a builder such as AllReduce(), or a Strategy, not {checks.brief(builder)}."
        )
    if has_old_tensorflow():
        if isinstance(builder, Strategy):
            refuse_additions(builder)
        raise UnsupportedError(
            "Builders from autodist_ray.strategy need TensorFlow 2.19 or later and Keras 3, so install "
            "autodist_ray on a current Python, or take the builder from autodist.strategy."
        )
    return (BUILTIN, None, builder.copy()) if isinstance(builder, Strategy) else (BUILTIN, builder, None)


def require_autodist() -> None:
    from importlib.util import find_spec

    if not has_old_tensorflow() or ("autodist" not in sys.modules and find_spec("autodist") is None):
        raise UnsupportedError(
            "AutoDist programs need Python 3.8 with tensorflow==2.2.3 and `pip install --no-deps autodist==0.7.0rc2`; "
            "on this TensorFlow, use TFTrainer with a builder from autodist_ray.strategy."
        )


def as_request(scaling: Scaling | Replicas, ready: Strategy | None) -> Wanted:
    if isinstance(scaling, Replicas):
        return scaling
    if scaling is None and ready is not None:
        return implied_resources(ready)
    request = as_scaling(scaling)
    if ready is not None and isinstance(request, ScalingConfig) and request.min_hosts:
        raise ConfigError("min_hosts needs a strategy builder: a ready Strategy cannot be rebuilt for fewer hosts.")
    return request


def first_patience(given: Failure, failure: FailureConfig) -> Patience:
    """Whoever gives a FailureConfig may know of nodes to come."""
    return Patience(failure.timeout_s, gives_up_early=given is None)


def as_creator(engine: str, given: ModelCreator) -> Callable[..., Models]:
    """A model that was given in place of `model_creator` is sent as it is now, and stays as it is."""
    keras, tf = sys.modules.get("keras"), sys.modules.get("tensorflow")
    first = given[0] if isinstance(given, tuple) and given else given
    if engine != BUILTIN or not keras or not tf or not isinstance(first, (keras.Layer, tf.Module, tf.Variable)):
        return cast(Callable[..., Models], given)
    from autodist_ray.model import sending

    return sending.send(given)[0]


def checked_statistics(value: Statistics) -> Statistics:
    if not isinstance(value, str) or value not in ("global", "local"):
        raise ConfigError(f"batch_statistics must be 'global' or 'local', not {checks.brief(value)}.")
    return value


def check_code(engine: str, code: Code, datasets: Mapping[str, Dataset] | None) -> None:
    optional = {"train_step", "validation_step", "validation_data_creator", *(["data_creator"] if datasets else [])}
    for name, value in code.items():
        if name != "config" and (value is not None or name not in optional):
            checks.function(name, value)
            if name in _CREATORS:
                creator_parameters(name, value)
    if engine == AUTODIST:
        extras = [name for name in ("validation_step", "validation_data_creator") if code[name] is not None]
        for what in extras + ["datasets"] * bool(datasets) + ["train_step=None"] * (code["train_step"] is None):
            raise UnsupportedError(f"{what} needs the built-in engine; on AutoDist, use autodist_ray.run.")
    if datasets is not None:
        _check_datasets(code, datasets)


def _check_datasets(code: Code, datasets: Mapping[str, Dataset]) -> None:
    if not isinstance(datasets, Mapping) or not all(hasattr(d, "streaming_split") for d in datasets.values()):
        raise ConfigError(
            f"datasets must be a dict of Ray datasets, such as {{'train': ds}}, not {checks.brief(datasets)}."
        )
    if code["data_creator"] is None:
        checks.known_keys("datasets", datasets, ("train", "validation"))
        if "train" not in datasets:
            raise ConfigError("datasets needs the key 'train'.")
    elif datasets and not takes_context(code["data_creator"]):
        raise ConfigError("With datasets, data_creator must take `context` and read context.datasets, or be None.")


def make_job(
    engine: str,
    groups: Mapping[str, Mapping[str, Any]],
    timeout_s: float,
    seed: int | None,
    scripts: Sequence[str] = (),
    is_shipped: bool = False,
) -> Job:
    if seed is not None:
        seed = checks.whole_number("seed", seed, 0, 2**32 - 1)
    settings = Settings.of_this_process(engine == BUILTIN, with_objects=not is_shipped)
    secret = secrets.token_hex(32).encode()
    return Job(engine, pack(groups, scripts), secret, timeout_s, seed, settings, is_shipped=is_shipped)
