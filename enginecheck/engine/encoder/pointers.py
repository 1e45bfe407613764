"""Weights by address, for other kernels to read without a copy."""

import ctypes
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_CPU, _CUDA, _BFLOAT = 1, 2, 4  # DLPack's numbers for devices and a type
_TENSOR_AT = {b"dltensor": 0, b"dltensor_versioned": 32}  # where a capsule's DLTensor starts


class _TensorStart(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


# Prototypes of our own: setting types on ctypes.pythonapi's functions would change them for the whole process.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class DevicePtr:
    """A row-major tensor in a backend's memory, which stays alive as long as this or anything made from it does.

    It is read-only: it may be the checkpoint's mapped file. `device` is "cpu" or "cuda:N". NumPy has no BF16, so the
    array interfaces show its bits as uint16; DLPack gives the true type.
    """

    address: int
    shape: tuple[int, ...]
    format: str
    device: str
    owner: object = field(repr=False, compare=False)

    def _interface(self, read_only: bool) -> dict[str, Any]:
        if self.format not in _TYPES:
            raise BufferError(f"{self.format} is no array's type")
        data = (self.address, read_only)
        return {"version": 3, "shape": self.shape, "typestr": _TYPES[self.format], "data": data, "strides": None}

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self.device != "cpu":
            raise AttributeError(f"the tensor is on {self.device}, not in the host's memory")
        return self._interface(read_only=True)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device == "cpu":
            raise AttributeError("the tensor is in the host's memory, not on a CUDA device")
        return self._interface(read_only=False)  # torch takes no other

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0) if self.device == "cpu" else (_CUDA, int(self.device.partition(":")[2]))

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """NumPy makes the capsule, with a deleter that lets go of this pointer; only the device and type are ours.

        The weights were complete when the engine was loaded, so that no `stream` has anything to wait for.
        """
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DevicePtr is passed where it lies, and never copied")
        # Before version 1, DLPack cannot say that a tensor is read-only, and NumPy would not export one that is.
        versioned = max_version is not None and max_version[0] >= 1
        array = np.asarray(SimpleNamespace(__array_interface__=self._interface(read_only=versioned), pointer=self))
        capsule = array.__dlpack__(max_version=max_version)
        name = _capsule_name(capsule)
        tensor = _TensorStart.from_address(_capsule_pointer(capsule, name) + _TENSOR_AT[name])
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if self.format == "BF16":
            tensor.type_code = _BFLOAT
        return capsule


@dataclass(frozen=True)
class LoadedBlock:
    """A ViT block's weights, where the backend's kernels read them.

    Matrices are [out, in] in their stored format, and vectors are float32. `qkv_w` holds all Q, then K, then V; `qkv_b`
    is None in a model without one. In a gated MLP, `fc1_w` holds the gate, then up.
    """

    norm1_w: DevicePtr
    norm1_b: DevicePtr
    qkv_w: DevicePtr
    qkv_b: DevicePtr | None
    proj_w: DevicePtr
    proj_b: DevicePtr
    norm2_w: DevicePtr
    norm2_b: DevicePtr
    fc1_w: DevicePtr
    fc1_b: DevicePtr
    fc2_w: DevicePtr
    fc2_b: DevicePtr
