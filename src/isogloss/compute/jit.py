"""Decorators that compile kernels with numba and cache the machine code on disk."""

import logging
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import xxhash
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

log = logging.getLogger(__name__)

# An unindented import statement: its `from` module, if any, and its names. `ast.parse` would slow down start-up.
IMPORT_PATTERN = re.compile(r"\n(?:from (\S+) )?import (\([^)]*\)|.*)")


@cache
def _read_source(module: str) -> str:
    """Return the source of the imported `module`, with a leading newline for `IMPORT_PATTERN`."""
    path = sys.modules[module].__file__
    return "\n" + (Path(path).read_text("utf-8") if path else "")


def find_dependencies(module: str) -> set[str]:
    """Return `module` and the modules of its top-level package that it imports at module level, transitively."""
    package, dependencies, pending = module.partition(".")[0], {module}, [module]
    while pending:
        for parent, names in IMPORT_PATTERN.findall(_read_source(pending.pop())):
            for name in [parent, *(f"{parent}.{name}".lstrip(".") for name in re.findall(r"[\w.]+", names))]:
                if name.partition(".")[0] == package and name in sys.modules and name not in dependencies:
                    dependencies.add(name)
                    pending.append(name)
    return dependencies


@cache
def _hash_dependencies(module: str) -> str:
    """Return a hex digest of all source that can be compiled into a kernel of `module`."""
    return xxhash.xxh3_64_hexdigest("".join(map(_read_source, sorted(find_dependencies(module)))).encode())


@cache
def _log_compilation(module: str) -> None:
    """Log that the kernels of `module` are being compiled."""
    log.info(f"Compiling the kernels for {module}. This takes a few seconds, once.")


class _FaultTolerantCache(FunctionCache):  # type: ignore[misc]
    """A cache that is keyed by the source of a kernel's dependencies, and treats any I/O failure as a miss.

    numba's own checks only the kernel's file, so it loads stale code after an imported intrinsic or constant changes.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # numba writes its index before its data, so reusing a file name could pair a new index with stale code.
        digest = _hash_dependencies(function.__module__)
        self._cache_file = IndexDataCacheFile(self.cache_path, f"{self._impl.filename_base}-{digest}", digest)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached kernel for `signature`, or None if it must be compiled. A corrupt cache is discarded."""
        # numba's method first imports all of its compiler's registries and SciPy, which delays every command.
        # Compiled code needs only the symbols of the runtime.
        rtsys.initialize(context)
        try:
            if (compiled := self._load_overload(signature, context)) is not None:
                return compiled
        except Exception:  # a corrupt file can raise any exception type
            with suppress(OSError):
                self.flush()
        _log_compilation(self._py_func.__module__.rpartition(".")[2])
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Store the kernel `compiled` for `signature` in the cache, ignoring any failure to write it."""
        with suppress(Exception):
            super().save_overload(signature, compiled)


def _compile_function[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Return a numba dispatcher for `function`. `options` are passed to `numba.njit`."""
    compiled = numba.njit(function, nogil=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True, **options)
    with suppress(RuntimeError, OSError):  # no writable cache directory, or no readable source
        compiled._cache = _FaultTolerantCache(function)
    return cast(Function, compiled)


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` as a kernel that is compiled on its first call and releases the GIL.

    It must not allocate or return arrays: numba's runtime is disabled, because its atomic reference counting would
    dominate the running time. Whatever it uses from other modules must come from absolute, module-level imports,
    which are the ones that the cache key covers.
    """
    return _compile_function(function)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` as a helper that is inlined into kernels. It cannot be called from Python."""
    return _compile_function(function, forceinline=True, no_cpython_wrapper=True)


def compile_fastmath_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` as a kernel whose floating-point sums may be reassociated and fused, so that they vectorize."""
    return _compile_function(function, fastmath={"reassoc", "contract"})
