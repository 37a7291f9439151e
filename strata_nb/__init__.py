"""Run mixture-of-experts models far larger than the GPU on one PC."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .decode.reply import Reply, Stats
from .engine.engine import Engine, load
from .errors import BudgetError, DeviceError, FileError, PromptError, SettingError, StrataError

if TYPE_CHECKING:
    from .lab.compare import compare
    from .lab.dashboard import dashboard
    from .lab.predict import predict
    from .lab.results import Results
    from .lab.sweep import sweep

__all__ = [
    "BudgetError",
    "DeviceError",
    "Engine",
    "FileError",
    "PromptError",
    "Reply",
    "Results",
    "SettingError",
    "Stats",
    "StrataError",
    "compare",
    "dashboard",
    "load",
    "predict",
    "sweep",
]


def __getattr__(name: str) -> Any:
    """The lab is imported at its first use, so that the engine needs no widget or plotting library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".lab.{name.lower()}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
