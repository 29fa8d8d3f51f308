"""Reducing the time that imports take."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# These take a quarter of Keras's import time, for utilities that no model uses.
KERAS_OPTIONAL_MODULES = ("scipy.signal", "sklearn", "matplotlib.pyplot")


@contextmanager
def hide_modules(*names: str) -> Iterator[None]:
    """Make imports of the modules `names` fail within the block, unless already imported.

    This affects every thread, so never use it in the process of a caller of the Python API.
    """
    hidden_names = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden_names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        unhide_modules(*hidden_names)


def unhide_modules(*names: str) -> None:
    """End the effect of an enclosing `hide_modules` on the modules `names`."""
    for name in names:
        if name in sys.modules and sys.modules[name] is None:
            del sys.modules[name]


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Collect garbage less often within the block. By default it takes a fifth of an import's time and frees little."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 100_000))  # 0 means that the caller has disabled it
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
