"""Finds out before a Tune trial trains whether it will be able to save. Tune has no public way to ask."""

import inspect

import ray
from ray.tune import PlacementGroupFactory, Trainable
from ray.tune.experiment import Trial

from autodist_ray.compat import registry
from autodist_ray.errors import ConfigError

registry.require("ray.tune")


def note_whether_it_saves(request: PlacementGroupFactory) -> None:
    """On the driver, while a `Trial` asks for its resources. Only the request reaches the trial's process."""
    callers = (entry.frame.f_locals.get("self") for entry in inspect.stack(context=0))
    trial = next((caller for caller in callers if isinstance(caller, Trial)), None)
    request.is_for_a_trial_that_saves = trial is not None and bool(trial.checkpoint_at_end or trial.checkpoint_freq)


def check(trainable: Trainable) -> None:
    if trainable._storage and getattr(trainable.trial_resources, "is_for_a_trial_that_saves", False):
        try:
            trainable._storage._check_validation_file()
        except RuntimeError:
            raise ConfigError(
                f"This trial runs on {ray.util.get_node_ip_address()}, which cannot see Tune's storage_path "
                f"{trainable._storage.storage_fs_path}, so it could not save. Give RunConfig a storage_path that all "
                "hosts share, such as a URI, or CheckpointConfig(checkpoint_at_end=False)."
            ) from None
