"""Counting the threads that may call a C++ extension."""

import threading
import weakref
from collections.abc import Callable

from halomem import _native

# These start threads that run only their own code, and none of the script's.
_HARMLESS = (
    "tqdm. multiprocessing.queues. concurrent.futures.process. torch.utils.data._utils.pin_memory. "
    "torch._inductor.compile_worker. tensorboard. wandb. ipykernel. IPython."
)


def _counts(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    return not f"{getattr(code, '__module__', '')}.".startswith(tuple(_HARMLESS.split()))


def count_running() -> None:
    """Nothing tells when one of these ends, so it counts for as long as its object lives."""
    for thread in threading.enumerate():
        if thread is not threading.main_thread() and _counts(thread):
            _native.count_threads(1)
            weakref.finalize(thread, _native.count_threads, -1)


def counted(bootstrap: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    def counting(thread: threading.Thread) -> None:
        count = int(_counts(thread))
        _native.count_threads(count)
        try:
            bootstrap(thread)
        finally:
            _native.count_threads(-count)

    return counting
