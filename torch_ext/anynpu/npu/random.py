"""The devices' default generators. A state is 8 bytes of seed and 8 bytes of offset."""

from collections.abc import Iterable

import torch

from anynpu import _device
from anynpu.compat.device import default_generator
from anynpu.npu._index import DeviceLike, index_of


def _generator(device: DeviceLike = None) -> torch.Generator:
    return default_generator(index_of(device))


def _generators() -> list[torch.Generator]:
    return [_generator(index) for index in range(_device.device_count())]


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in _generators()]


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    _generator(device).set_state(new_state)


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in _generators():
        generator.manual_seed(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()
