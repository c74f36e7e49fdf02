"""Reaches the HDF5 datasets behind the store that Keras saves variables to. That takes only whole arrays."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, MutableMapping, Sequence

import numpy as np

from autodist_ray.compat.registry import private

if TYPE_CHECKING:
    import h5py

saving_lib = private("keras.src.saving.saving_lib")
Store = MutableMapping[str, np.ndarray]


def is_plain(store: Store) -> bool:
    """Whether it is one HDF5 file, and not several."""
    return type(store) is saving_lib.H5IOStore


def new_dataset(store: Store, key: str, shape: Sequence[int], dtype: np.dtype) -> h5py.Dataset:
    store[key] = np.zeros(0)  # The first value makes the group.
    del store[key]
    return vars(store)["_h5_entry_group"].create_dataset(key, shape, dtype)


def dataset(store: Store, key: str) -> h5py.Dataset:
    """With the checks against a hostile file that this version of Keras makes."""
    return getattr(saving_lib, "safe_get_h5_dataset", operator.getitem)(vars(store)["_h5_entry_group"], key)
