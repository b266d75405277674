"""A profile: the cost model's coefficients for one GPU. `python -m benchmarks profile` fits one."""

import dataclasses
import functools
import importlib.resources
import json
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax

from jax_norm._runtime import extension

FOLDER = importlib.resources.files(__package__) / "profiles"

_WITHOUT_A_GPU = "NVIDIA H200"


class Gpu(NamedTuple):
    """A GPU's own properties, as src/host/cuda/device.h describes them."""

    multiprocessors: int
    shared_bytes: int
    l2_bytes: int
    bytes_per_microsecond: float
    instructions_per_microsecond: float
    float64_slowdown: int


@dataclasses.dataclass(frozen=True, eq=False)
class Profile:
    """`coefficients` has one for each term of estimates.py, by the path's name and the term's."""

    name: str
    gpu: Gpu
    coefficients: Mapping[str, Mapping[str, float]]

    @classmethod
    def from_json(cls, text: str) -> "Profile":
        fields = json.loads(text)
        return cls(**fields | {"gpu": Gpu(**fields["gpu"])})

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"gpu": self.gpu._asdict()}, indent=2) + "\n"


@functools.cache
def current() -> Profile:
    """Returns the profile for this job's GPUs."""
    gpus = extension.local_gpus()
    if not gpus:
        return profile_for(_WITHOUT_A_GPU, None, is_alone=True)
    return profile_for(gpus[0].device_kind, local_gpu(), is_alone=jax.process_count() == 1)


def local_gpu() -> Gpu | None:
    """Returns the properties of this machine's first GPU, if it has one that CUDA can describe."""
    native, gpus = extension.register(), extension.local_gpus()
    if isinstance(native, str) or not gpus:
        return None
    properties = native.properties_of(gpus[0].local_hardware_id)
    return properties and Gpu(*properties)


def profile_for(name: str, gpu: Gpu | None, is_alone: bool) -> Profile:
    """Returns the GPU's own profile, or else the nearest one with this GPU's properties.

    Args:
      is_alone: Whether this is the job's only process. All processes must make the same choices,
        and cards of one name can have different clocks. So otherwise their rates are not used.
    """
    profiles = {profile.name: profile for profile in _shipped()}
    if name in profiles or gpu is None:
        return profiles.get(name, profiles[_WITHOUT_A_GPU])
    size = gpu.multiprocessors
    nearest = min(profiles.values(), key=lambda p: abs(math.log(p.gpu.multiprocessors / size)))
    if not is_alone:
        share = size / nearest.gpu.multiprocessors
        gpu = gpu._replace(
            bytes_per_microsecond=share * nearest.gpu.bytes_per_microsecond,
            instructions_per_microsecond=share * nearest.gpu.instructions_per_microsecond,
        )
    return dataclasses.replace(nearest, gpu=gpu)


def _shipped() -> list[Profile]:
    files = sorted(FOLDER.iterdir(), key=lambda file: file.name)
    return [Profile.from_json(file.read_text()) for file in files if file.name.endswith(".json")]
