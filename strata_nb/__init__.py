"""Run mixture-of-experts models far larger than the GPU on one PC."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .decode.reply import Reply, Stats
from .engine.engine import Engine, load
from .errors import BudgetError, DeviceError, FileError, PromptError, SettingError, StrataError
from .experts.profiles import save_profile

if TYPE_CHECKING:
    from .lab.battery import battery
    from .lab.compare import compare
    from .lab.dashboard import dashboard
    from .lab.needle import needle
    from .lab.predict import predict
    from .lab.replay import hit_rates, plot_hit_rates, replay
    from .lab.results import Results
    from .lab.sweep import sweep
    from .lab.traces import load_trace, record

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
    "battery",
    "compare",
    "dashboard",
    "hit_rates",
    "load",
    "load_trace",
    "needle",
    "plot_hit_rates",
    "predict",
    "record",
    "replay",
    "save_profile",
    "sweep",
]
_LAB_MODULES = {"hit_rates": "replay", "plot_hit_rates": "replay", "load_trace": "traces", "record": "traces"}


def __getattr__(name: str) -> Any:
    """The lab is imported at its first use, so that the engine needs no widget or plotting library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".lab.{_LAB_MODULES.get(name, name.lower())}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
