"""Control over how long a peer's GPU pools stay mapped in this process.

To write to a peer on its machine, UCX maps the peer's whole pool by CUDA IPC, and the driver frees
no memory that is still mapped. By default UCX caches each mapping until the process exits, so a
dead peer's pool would stay allocated. With that cache off, UCX counts references instead and
unmaps at zero, which is after every write. So the cache is turned off, and each connection holds
one reference of its own. NIXL's transfers offer no such reference, so it is taken through UCT,
the public lower layer of the UCX that NIXL has loaded.
"""

import ctypes
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

logger = logging.getLogger(__name__)

_COMPONENT_NAME = b"cuda_ipc"
_COMPONENT_ATTR_FIELD_NAME = 1
_MEM_ACCESS_ALL = 0b11111 << 5
_MAX_KEY_BYTES = 255  # UCX sends a key's length in one byte


class _ComponentAttr(ctypes.Structure):
    """The start of `uct_component_attr_t`. UCT writes only the fields in the mask."""

    _fields_ = [("field_mask", c_uint64), ("name", ctypes.c_char * 16)]


class _RkeyBundle(ctypes.Structure):
    """UCT's `uct_rkey_bundle_t`: an unpacked key to a peer's memory."""

    _fields_ = [("rkey", c_void_p), ("handle", c_void_p), ("type", c_void_p)]


class UctError(Exception):
    """A UCT function returned an error status."""


class CudaIpc:
    """UCT's `cuda_ipc` component, which exports and maps GPU memory. See `set_up_cuda_ipc`."""

    def __init__(self, uct: ctypes.CDLL, component: c_void_p) -> None:
        self._uct = uct
        self._component = component

    def export(self, address: int, size: int) -> bytes:
        """Return the key with which another process can map this GPU memory."""
        config, domain, registration = c_void_p(), c_void_p(), c_void_p()
        extent = c_void_p(address), c_size_t(size)
        no_options = c_uint64(0)  # a parameter struct with an empty field mask
        key = ctypes.create_string_buffer(_MAX_KEY_BYTES)
        uct = self._uct
        with ExitStack() as cleanup:
            _call(uct, "uct_md_config_read", self._component, None, None, byref(config))
            cleanup.callback(uct.uct_config_release, config)
            _call(uct, "uct_md_open", self._component, _COMPONENT_NAME, config, byref(domain))
            cleanup.callback(uct.uct_md_close, domain)
            _call(uct, "uct_md_mem_reg", domain, *extent, _MEM_ACCESS_ALL, byref(registration))
            cleanup.callback(uct.uct_md_mem_dereg, domain, registration)
            _call(uct, "uct_md_mkey_pack_v2", domain, registration, *extent, byref(no_options), key)
        return key.raw

    @contextmanager
    def mapped(self, key: bytes, address: int) -> Iterator[None]:
        """Keep the peer's memory at `address` mapped. Raises `UctError` if it is out of reach."""
        bundle, local_address = _RkeyBundle(), c_void_p()
        remote_key = self._component, byref(bundle)
        _call(self._uct, "uct_rkey_unpack", self._component, key, byref(bundle))
        try:
            _call(self._uct, "uct_rkey_ptr", *remote_key, c_uint64(address), byref(local_address))
            yield
        finally:
            self._uct.uct_rkey_release(*remote_key)


def set_up_cuda_ipc(nixl_package: Path) -> CudaIpc | None:
    """Turn UCX's mapping cache off. It must come before the process's first NIXL agent.

    Returns None where UCX has no CUDA IPC, as on a machine without a GPU driver.
    """
    library = next(nixl_package.with_suffix(".libs").glob("libuct-*.so*"), None)
    if library is None:
        logger.warning("NIXL is not from its wheel, so a dead peer's GPU pools may stay allocated")
        return None
    uct = ctypes.CDLL(str(library))
    component = _find_component(uct)
    if component is None:
        return None  # UCX would warn of a variable that nothing reads
    os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
    return CudaIpc(uct, component)


def _find_component(uct: ctypes.CDLL) -> c_void_p | None:
    components, count = ctypes.POINTER(c_void_p)(), c_uint()
    _call(uct, "uct_query_components", byref(components), byref(count))
    try:
        for component in map(c_void_p, components[: count.value]):
            attributes = _ComponentAttr(_COMPONENT_ATTR_FIELD_NAME)
            _call(uct, "uct_component_query", component, byref(attributes))
            if attributes.name == _COMPONENT_NAME:
                return component
        return None
    finally:
        uct.uct_release_component_list(components)


def _call(uct: ctypes.CDLL, name: str, *arguments: object) -> None:
    function = getattr(uct, name)
    function.restype = ctypes.c_int8  # `ucs_status_t` is a packed enum
    if status := function(*arguments):
        raise UctError(f"{name} failed with UCX status {status}")
