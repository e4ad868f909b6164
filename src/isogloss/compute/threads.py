"""Thread parallelism over blocks whose shapes do not depend on the thread count.

A multithreaded BLAS sums in an order that depends on its thread count, so it is limited to one thread inside these
functions. They use the thread count that BLAS had, so OMP_NUM_THREADS and threadpoolctl also control isogloss.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy  # noqa: F401  (loads the BLAS library that threadpoolctl looks for)
from threadpoolctl import OpenBLASController, ThreadpoolController

STREAM_THREAD_PREFIX = "isogloss-worker"


@cache
def _get_blas_libraries() -> list[Any]:
    """Return threadpoolctl's controllers for the loaded BLAS libraries."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _is_per_thread(library: Any) -> bool:
    """Return True if the thread limit of `library` is thread-local, as in MKL and OpenMP builds of OpenBLAS."""
    return bool(library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp")


def _set_thread_counts(counts: dict[Any, int]) -> dict[Any, int]:
    """Apply `counts`, which maps each library to a thread count, and return the previous counts."""
    previous_counts = {library: library.num_threads for library in counts}
    for library, count in counts.items():
        # threadpoolctl ignores all but the first thread that sets OpenBLAS, and another may have to restore it.
        OpenBLASController.clear_controlling_thread(force=True)
        library.set_num_threads(count)
        OpenBLASController.clear_controlling_thread()
    return previous_counts


def _get_thread_count() -> int:
    """Return the smallest BLAS thread count, or else OMP_NUM_THREADS, or else the number of usable CPUs."""
    if _get_blas_libraries():
        return int(min(library.num_threads for library in _get_blas_libraries()))
    requested = os.environ.get("OMP_NUM_THREADS", "")  # threadpoolctl does not detect Apple's Accelerate
    return (int(requested) if requested.isdecimal() else 0) or os.process_cpu_count() or 1


class _BlasLimit:
    """A reentrant, thread-safe limit of BLAS to one thread.

    A process-wide limit is set by the first caller to enter and restored by the last to exit. A thread-local limit
    is set and restored by every caller.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._thread_count = 1
        self._global_counts: dict[Any, int] = {}

    @contextmanager
    def __call__(self) -> Iterator[int]:
        """Limit BLAS to one thread inside the context, and yield the thread count from before the outermost entry."""
        with self._lock:
            if not self._entry_count:
                self._thread_count = _get_thread_count()
                self._global_counts = _set_thread_counts(
                    {library: 1 for library in _get_blas_libraries() if not _is_per_thread(library)}
                )
            self._entry_count += 1
            local_counts = _set_thread_counts(dict.fromkeys(filter(_is_per_thread, _get_blas_libraries()), 1))
        try:
            yield self._thread_count
        finally:
            with self._lock:
                self._entry_count -= 1
                _set_thread_counts(local_counts if self._entry_count else local_counts | self._global_counts)


limit_blas_threads = _BlasLimit()
"""A context manager that limits BLAS to one thread, and yields the thread count from before the limit."""


def split_range(length: int, max_size: int) -> list[slice]:
    """Return slices that partition `range(length)` into near-equal blocks of at most `max_size`.

    The range is cut at an even number of blocks for load balance, unless `length <= max_size // 8`. Empty blocks
    are omitted.
    """
    block_count = 1 if length <= max_size // 8 else 2 * -(-length // (2 * max_size))
    edges = (index * int(length) // block_count for index in range(block_count + 1))
    return [slice(start, stop) for start, stop in pairwise(edges) if stop > start]


def map_streaming[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
    """Yield `function(item)` for `items` in order, computing at most two items for each thread in advance.

    BLAS is limited only during each call of `function`, since the caller may never exhaust the generator.
    """

    def run_item(item: Item) -> Result:
        with limit_blas_threads():
            return function(item)

    with limit_blas_threads() as thread_count:
        pool = ThreadPoolExecutor(thread_count, thread_name_prefix=STREAM_THREAD_PREFIX)
    try:
        yield from pool.map(run_item, items, buffersize=2 * thread_count)
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _get_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return the shared pool that has `thread_count` threads."""
    return ThreadPoolExecutor(thread_count)


if hasattr(os, "register_at_fork"):  # a forked child inherits the pool object but not its threads
    os.register_at_fork(after_in_child=_get_pool.cache_clear)

_thread_state = threading.local()  # its `batch` is that of the job which the thread is running


class _Batch:
    """The `jobs` of one `map_parallel` call. `parent` is the batch of the job that made the call, if any.

    A thread that has no job of this batch left to start runs those of its descendants, so that one long job with
    parallel parts does not leave the other threads idle.
    """

    def __init__(self, jobs: Iterable[Callable[[], Any]], parent: _Batch | None) -> None:
        self.results: dict[int, Any] = {}
        self.errors: list[BaseException] = []
        self._pending, self._running_count = deque(enumerate(jobs)), 0
        self._children: list[_Batch] = []
        self._changed: threading.Condition = parent._changed if parent else threading.Condition()
        if parent:
            with self._changed:
                parent._children.append(self)
                self._changed.notify_all()

    def _find_pending(self) -> _Batch | None:
        """Return this batch or a descendant that has a pending job, or None. The lock must be held."""
        self._children = [child for child in self._children if child._pending or child._running_count]
        return self if self._pending else next(filter(None, (child._find_pending() for child in self._children)), None)

    def _run_next_job(self) -> bool:
        """Wait for a job of this batch or of a descendant, and run it. Return False if this batch is complete."""
        with self._changed:
            while not (owner := self._find_pending()):
                if not self._running_count:
                    return False
                self._changed.wait()
            index, job = owner._pending.popleft()
            owner._running_count += 1
        outer_batch = getattr(_thread_state, "batch", None)
        try:
            _thread_state.batch = owner
            owner.results[index] = job()
        except BaseException as error:
            owner.cancel_pending(error)
        finally:
            _thread_state.batch = outer_batch
            with self._changed:
                owner._running_count -= 1
                if not owner._running_count:
                    self._changed.notify_all()
        return True

    def cancel_pending(self, error: BaseException) -> None:
        """Record `error`, and drop the jobs that have not started."""
        with self._changed:
            self.errors.append(error)
            self._pending.clear()

    def run_jobs(self) -> None:
        """Run jobs until this batch is complete."""
        with limit_blas_threads():
            while self._run_next_job():
                pass


def map_parallel[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `[function(item) for item in items]`, computed in parallel with BLAS limited to one thread.

    The calling thread also runs items and never waits for a worker that has not started, so nested calls cannot
    deadlock. Keep each item short, since a KeyboardInterrupt waits for the running ones.
    """
    with limit_blas_threads() as thread_count:
        if len(items) <= 1 or thread_count == 1 or threading.current_thread().name.startswith(STREAM_THREAD_PREFIX):
            return [function(item) for item in items]
        batch = _Batch((partial(function, item) for item in items), getattr(_thread_state, "batch", None))
        futures = [_get_pool(thread_count - 1).submit(batch.run_jobs) for _ in range(min(thread_count, len(items)) - 1)]
        try:
            batch.run_jobs()
        except BaseException as error:  # an interrupt between jobs
            batch.cancel_pending(error)
            batch.run_jobs()
        # A worker must restore its BLAS limit before this thread does.
        wait([future for future in futures if not future.cancel()])
    # A cancelled future stays in the pool's queue, so `batch` must not keep references to errors or results.
    errors, results, batch.errors, batch.results = batch.errors, batch.results, [], {}
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
