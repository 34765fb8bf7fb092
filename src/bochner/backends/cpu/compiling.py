"""How Bochner's inner loops are compiled and cached."""

import logging
import pickle
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
from numba.core import entrypoints, event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from bochner import process

REASSOCIATION_FLAGS = {"contract", "reassoc"}  # sums may be reordered, which lets them vectorise
# NaN and infinity keep their meaning, so that divergence stays visible.
_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}

# Numba renews a cached loop only when its own file changes. These files go into other files' loops.
_SHARED_FILES = (
    "activations.py", "compiling.py", "embeddings.py", "skinny_matmul.py", "trig.py",
    "../../serialization/file_format.py",
)  # fmt: skip
_SHARED_FILES_CHECKSUM = zlib.crc32(b"".join((Path(__file__).parent / name).read_bytes() for name in _SHARED_FILES))

# Numba would load other packages' extensions at the first call, outside its lock, and race with a second thread.
# A command uses none of them, and importing them can take a sixth of a short one.
if process.is_command:
    entrypoints._already_initialized = True
entrypoints.init_all()


class _CompilationListener(event.Listener):
    """The wait would otherwise pass for slow training."""

    has_logged = False

    def on_start(self, started: Any) -> None:
        if not self.has_logged and started.data["dispatcher"].py_func.__module__.startswith("bochner."):
            self.has_logged = True
            logging.getLogger("bochner").info("Compiling inner loops. Later runs load them from a cache.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())


class _OptionalCache(FunctionCache):
    """A full disk or a truncated cache file costs a compilation instead of raising an error."""

    _ERRORS = (EOFError, OSError, pickle.UnpicklingError)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)  # the base class would also load the compiler's registries
        try:
            return self._load_overload(signature, target_context)
        except self._ERRORS:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(*self._ERRORS):
            super().save_overload(signature, result)


def compile_jit(function: Any = None, **options: Any) -> Any:
    """`numba.njit`, cached in `NUMBA_CACHE_DIR`, beside the source or in the user's cache, if any is writable."""
    if function is None:
        return partial(compile_jit, **options)
    loop, name = numba.njit(**_JIT_OPTIONS | options)(function), function.__qualname__
    function.__qualname__ = f"{name}-{_SHARED_FILES_CHECKSUM:08x}"  # it names the cache's files
    with suppress(RuntimeError):
        loop._cache = _OptionalCache(function)
    function.__qualname__ = name
    return loop
