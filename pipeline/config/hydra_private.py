"""All uses of Hydra's undocumented interfaces. tests/config/ pins each of them."""

from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Transformer

__all__ = ["Override", "OverridesParser", "Transformer", "isolate_global_hydra"]


@contextmanager
def isolate_global_hydra() -> Iterator[None]:
    """Clear Hydra's singleton within the block and then restore it, since the caller may be a Hydra application."""
    previous_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = previous_hydra
