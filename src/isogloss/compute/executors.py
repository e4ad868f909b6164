"""Running independent tasks in local worker processes or on a Dask cluster, behind the standard `Executor`."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    as_completed,
)
from contextlib import contextmanager
from typing import Any

from isogloss.compute.threads import limit_blas_threads
from isogloss.core.errors import InputError, import_optional


def _exit_with_parent() -> None:
    """Start a thread that ends this worker when its parent dies, since a killed parent cannot end its workers."""

    def wait_for_parent(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, args=[multiprocessing.parent_process()], daemon=True).start()


class _IsolatedProcessPool(ThreadPoolExecutor):
    """Reusable worker processes, of which a dead one fails only its own task and is replaced.

    In one shared `ProcessPoolExecutor`, a worker that is killed for memory would fail every pending task. So each
    thread of this pool drives a process pool of size 1.
    """

    def __init__(self, worker_count: int) -> None:
        super().__init__(worker_count)
        self._pools: dict[int, ProcessPoolExecutor] = {}

    def submit[Result](self, function: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        """Return the future of `function(*arguments, **options)`, which runs in a pool thread's dedicated process.

        If that process dies, only this future fails, and the thread starts a new process for its next task.
        """

        def run_in_worker() -> Result:
            if (thread_id := threading.get_ident()) not in self._pools:
                self._pools[thread_id] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _exit_with_parent)
            try:
                return self._pools[thread_id].submit(function, *arguments, **options).result()
            except BrokenExecutor:
                self._pools.pop(thread_id).shutdown()
                raise

        return super().submit(run_in_worker)

    def terminate_workers(self) -> None:
        """Cancel the pending tasks and terminate this pool's processes, and no other child of the caller."""
        super().shutdown(wait=False, cancel_futures=True)
        for pool in list(self._pools.values()):
            pool.terminate_workers()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Shut down the threads and then their worker processes. The parameters are those of `Executor.shutdown`."""
        super().shutdown(wait, cancel_futures=cancel_futures)
        for pool in list(self._pools.values()):
            pool.shutdown(wait)


@contextmanager
def open_executor(scheduler: str | None, jobs: int) -> Iterator[Executor | None]:
    """Yield the executor of the Dask cluster at `scheduler`, else one of `jobs` local processes, or None for 0 jobs."""
    if scheduler is None and not jobs:
        yield None
        return
    if scheduler is None:
        with _IsolatedProcessPool(jobs) as pool:
            try:
                yield pool
            except BaseException:
                pool.terminate_workers()
                raise
        return
    try:
        client = import_optional("distributed", extra="studies").Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach the Dask scheduler at {scheduler}: {error}") from error
    with client:
        yield client.get_executor(pure=False)


def compute_threads_per_job(scheduler: str | None, jobs: int) -> int | None:
    """Return the thread count for each of `jobs` local processes, or None if each worker keeps its own default."""
    with limit_blas_threads() as threads:
        return None if scheduler or jobs <= 1 else max(1, min(threads, os.process_cpu_count() or 1) // jobs)


def run_tasks[Task, Result](
    executor: Executor | None, function: Callable[[Task], Result], tasks: Sequence[Task]
) -> Iterator[tuple[Task, Result | BaseException]]:
    """Yield (task, result or exception) for `function` of each of `tasks`, in order of completion.

    With `executor` None, the tasks run in this process. Dask cancels every task if it loses its scheduler.
    """
    if executor is None:
        for task in tasks:
            try:
                outcome: Result | BaseException = function(task)
            except Exception as error:
                outcome = error
            yield task, outcome
        return
    try:
        futures = {executor.submit(function, task): task for task in tasks}
    except Exception as error:
        raise InputError(f"Cannot submit the tasks: {error}") from error
    for future in as_completed(futures):
        if future.cancelled():
            yield futures[future], CancelledError("the scheduler was lost")
        else:
            yield futures[future], future.exception() or future.result()
