"""Run mixture-of-experts models far larger than the GPU on one PC."""

from .decode.reply import Reply, Stats
from .engine.engine import Engine, load
from .errors import BudgetError, DeviceError, FileError, PromptError, SettingError, StrataError

__all__ = [
    "BudgetError",
    "DeviceError",
    "Engine",
    "FileError",
    "PromptError",
    "Reply",
    "SettingError",
    "Stats",
    "StrataError",
    "load",
]
