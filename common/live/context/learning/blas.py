"""Keeps BLAS to one thread while contexts are fitted.

The matrices are too small to gain from more, and NumPy and SciPy each have a pool whose idle threads spin. With those,
an Agent and its server took three to five times the CPU.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

# The limit is the whole process's. One caller at a time sets it, lest a second take 1 for the program's own.
_limiting = threading.Lock()


@cache
def _blas() -> Any:
    # Slow to import, and only contexts need them. SciPy's BLAS is found only once it is loaded.
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    with ExitStack() as stack:
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_blas().limit(limits=1))
        yield
