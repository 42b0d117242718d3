"""Independent jobs, such as samples or a checkpoint's shards, here or on a Dask cluster."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager

from tensorkind.errors import InputError
from tensorkind.numerics.threads import core_count

# Called with the work done so far and the total.
Progress = Callable[[int, int], None]

CORES = core_count()
_CONNECT_SECONDS = 10


@contextmanager
def executor(cluster: str | None = None, *, workers: int | None = None) -> Iterator[Executor]:
    """The Dask cluster whose scheduler is at `cluster`, or `workers` local threads, by default one per core.

    Threads suffice here: the kernels and file access release the interpreter lock, and models run in worker processes.
    Jobs for a cluster must pickle, and the paths in them must mean the same on every worker.
    """
    if cluster is None:
        pool = ThreadPoolExecutor(workers or CORES)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A cluster needs Dask, which is missing; run: pip install 'tensorkind[cluster]'") from None
    try:
        client = Client(cluster, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {cluster!r}: {error}") from error
    with client:
        yield client.get_executor(pure=False)


def ordered_map[Job, Result](
    executor: Executor, function: Callable[[Job], Result], jobs: Iterable[Job], window: int = 2 * CORES
) -> Iterator[Result]:
    """Yields `function(job)` in the order of `jobs`, with at most `window` of them submitted and not yet yielded."""
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(executor.submit(function, job))
            if len(pending) >= window:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
