from . import agents, data, envs, goals, losses, nets, pictures, run, settings, trained
from .checks import UsageError
from .cli import main
from .data import Transitions
from .run import resume, train
from .settings import Recipe, Settings, load_presets
from .storage.table import results
from .trained import compare_runs, evaluate, load

__all__ = [
    "Recipe",
    "Settings",
    "Transitions",
    "UsageError",
    "agents",
    "compare_runs",
    "data",
    "envs",
    "evaluate",
    "goals",
    "load",
    "load_presets",
    "losses",
    "main",
    "nets",
    "pictures",
    "results",
    "resume",
    "run",
    "settings",
    "train",
    "trained",
]
