"""LEO beside Stable-Baselines3's DQN + HER on FrozenLake 8×8. It needs `pip install stable-baselines3`."""

import tempfile
import time
from typing import Any

import gymnasium
import numpy as np
import simulators
import tyro
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer  # pyright: ignore[reportMissingImports]
from stable_baselines3.common.vec_env import DummyVecEnv  # pyright: ignore[reportMissingImports]

import leo

CELLS, TARGET_SUCCESS = 64, 0.9
Curve = list[tuple[int, float, float]]  # steps, seconds of training, success


class Lake(gymnasium.Wrapper):
    """The lake in the form that HER takes. Each step on the goal's cell is worth 1."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("FrozenLake8x8-v1", is_slippery=False))
        names = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({name: spaces.Discrete(CELLS) for name in names})

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        cell, info = self.env.reset(seed=seed)
        self.goal = options["goal"] if options else self.np_random.integers(CELLS)
        return self._observe(cell), info

    def step(self, action: Any) -> tuple[dict, float, bool, bool, dict]:
        cell, _, terminated, truncated, info = self.env.step(int(action))
        return self._observe(cell), float(cell == self.goal), terminated, truncated, info

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return (achieved == desired).ravel().astype(np.float32)

    def _observe(self, cell: int) -> dict:
        return {"observation": cell, "achieved_goal": cell, "desired_goal": self.goal}


def main(steps: float = 2e5, gradient_steps: tuple[int, ...] = (1, 8), seed: int = 100, evals: int = 20) -> None:
    """Print each method's speed, and when it first reaches 0.9.

    Args:
        steps: Of each run.
        gradient_steps: DQN's, on 512 samples each, for every 256 steps. LEO takes 1.
        seed: Of each run.
        evals: In each run. They are not timed.
    """
    records: list[dict] = []
    with tempfile.TemporaryDirectory() as out:
        leo.train("leo_pqn", simulators.lake(), steps=steps, seed=seed, evals=evals, out=out, loggers=[records.append])
    _print_summary(
        "leo_pqn", [(r["step"], r["training_seconds"], r["eval_success"]) for r in records if "eval_success" in r]
    )
    for count in gradient_steps:
        _print_summary(f"DQN + HER, {count} gradient steps", _train_dqn_her(int(steps), count, seed, evals))


def _train_dqn_her(steps: int, gradient_steps: int, seed: int, evals: int) -> Curve:
    model = DQN(
        "MultiInputPolicy",
        DummyVecEnv([Lake] * 16),
        replay_buffer_class=HerReplayBuffer,
        policy_kwargs={"net_arch": [256, 256]},
        learning_rate=1e-3,
        buffer_size=steps,
        learning_starts=2048,  # HER needs a finished episode
        batch_size=512,
        gamma=0.9,
        train_freq=16,
        gradient_steps=gradient_steps,
        target_update_interval=1024,
        exploration_initial_eps=0.3,
        exploration_final_eps=0.3,
        seed=seed,
    )
    curve, seconds = [], 0.0
    for _ in range(evals):
        start = time.perf_counter()
        model.learn(steps // evals, reset_num_timesteps=False)
        seconds += time.perf_counter() - start
        curve.append((model.num_timesteps, seconds, np.mean([_is_solved(model, goal) for goal in range(CELLS)])))
    return curve


def _is_solved(model: DQN, goal: int) -> bool:
    env = Lake()
    obs, done = env.reset(options={"goal": goal})[0], False
    while obs["achieved_goal"] != goal and not done:
        obs, _, terminated, truncated, _ = env.step(model.predict(obs, deterministic=True)[0])
        done = terminated or truncated
    return obs["achieved_goal"] == goal


def _print_summary(name: str, curve: Curve) -> None:
    steps, seconds, success = curve[-1]
    reached = next((f"{at:,} steps and {after:.1f} s" for at, after, x in curve if x >= TARGET_SUCCESS), "never")
    print(
        f"{name}: {steps / seconds:,.0f} steps/s, ends at {success:.2f}, reaches {TARGET_SUCCESS}: {reached}",
        flush=True,
    )


if __name__ == "__main__":
    tyro.cli(main)
