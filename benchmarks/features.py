"""Whole runs of leo_pqn with each feature, at a size and about ten times that, by command and then from Python."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import leo

STEPS = 50_000


def _make_cases(runs: Path, scale: int) -> dict[str, dict[str, Any]]:
    maze, recorded = {1: 6, 10: 19}[scale], runs / f"record-{scale}"
    return {
        "record": {"record": True, "steps": STEPS * scale},
        "data": {"data": recorded, "steps": STEPS * scale},
        "init": {"init": recorded, "steps": STEPS * scale},
        "memory": {"memory": 24 * scale},
        "replay": {
            "replay_sequences": 24,
            "rare_replay_sequences": 24,
            "replay_size": 1e5 * scale,
            "rare_replay_size": 1e5 * scale,
        },
        "gymnasium": {"env": "simulators:taxi", "num_envs": 12 * scale},
        "pixels": {"env": "gridworld-pixels", "maze_size": maze},
        "sweep": {"learning_rate": np.linspace(1e-3, 2e-3, scale).tolist()},
    }


def main(features: tuple[str, ...] = ()) -> None:
    """Print the seconds of each run, with its evaluation. The command compiles, and Python finds that cached.

    Args:
        features: By default all. data and init need record.
    """
    with tempfile.TemporaryDirectory() as directory:
        runs = Path(directory)
        os.environ["XDG_CACHE_HOME"] = str(runs / "cache")
        for scale in (1, 10):
            for name, overrides in _make_cases(runs, scale).items():
                if name in features or not features:
                    print(
                        f"{name} × {scale}: {_time_run({'steps': STEPS} | overrides, runs / f'{name}-{scale}')}",
                        flush=True,
                    )


def _time_run(settings: dict[str, Any], out: Path) -> str:
    flags = []
    for name, value in (settings | {"out": out}).items():
        flags += [f"--{name.replace('_', '-')}", *([] if value is True else map(str, np.ravel(np.asarray(value))))]
    start, records = time.perf_counter(), []
    command = [sys.executable, "-m", "leo", "train", "leo_pqn", *flags]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, capture_output=True)
    middle = time.perf_counter()
    leo.train("leo_pqn", **settings, out=f"{out}-python", loggers=[records.append])
    speed = records[-1]["step"] / records[-1]["training_seconds"]
    return f"command {middle - start:.0f} s, Python {time.perf_counter() - middle:.0f} s, {speed:,.0f} steps/s"


if __name__ == "__main__":
    tyro.cli(main)
