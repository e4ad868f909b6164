"""The expensive matrix operations, behind one `Backend` interface with an implementation for each device type."""

import re

from isogloss.compute.backend import (
    Backend,
    CsrMatrix,
    DeviceArray,
    DeviceMatrix,
    Neighbours,
    TopKRequest,
    as_numpy,
    get_namespace,
)
from isogloss.core.errors import import_optional, make_unknown_name_error

__all__ = [
    "DEVICES",
    "Backend",
    "CsrMatrix",
    "DeviceArray",
    "DeviceMatrix",
    "Neighbours",
    "TopKRequest",
    "as_numpy",
    "get_backend",
    "get_namespace",
]

DEVICES = ("cpu", "cuda", "mps", "torch-cpu")


def get_backend(device: str) -> Backend:
    """Return the backend for `device`, which is one of `DEVICES` or "cuda:N".

    Raises:
        InputError: If `device` is unknown or unavailable, or needs torch and torch is not installed.
    """
    if device not in DEVICES and not re.fullmatch("cuda:(0|[1-9][0-9]?)", device):
        raise make_unknown_name_error("device", device, DEVICES)
    if device == "cpu":
        from isogloss.compute.cpu_backend import CpuBackend

        return CpuBackend()
    import_optional("torch", extra="torch")
    from isogloss.compute.torch_backend import TorchBackend

    return TorchBackend(device.removeprefix("torch-"))
