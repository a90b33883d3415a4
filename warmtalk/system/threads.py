"""The tiny model runs on one CPU thread.

It is thousands of small operations, and each ends at a barrier where OpenMP's threads spin. If another program has
taken one thread's core, every barrier lasts until the scheduler gives that core back.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread


def thread_variables(tiny: bool) -> dict[str, str]:
    """For the environment of a child process. A number that the user has set stands."""
    is_set = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    return {"OMP_NUM_THREADS": "1"} if tiny and not is_set else {}


@contextmanager
def limit_threads(tiny: bool) -> Iterator[None]:
    """The same for the calling thread, which gets its number back afterwards. Other threads keep theirs."""
    import torch

    before = torch.get_num_threads()
    if before == 1 or not thread_variables(tiny):
        yield
        return
    torch.set_num_threads(1)
    # That also became the default of threads that start later. Another thread can undo this part alone.
    (undo := Thread(target=torch.set_num_threads, args=[before])).start()
    undo.join()
    try:
        yield
    finally:
        torch.set_num_threads(before)
