"""Q-map: LEO's update with a convolutional head, whose output is a map with a goal in each cell."""

from typing import Any

from jaxtyping import PRNGKeyArray

import leo
from leo import agents, nets, run
from leo.recipes.leo_pqn import Leo
from leo.settings.options import Idle, Section

_DENSE_TRUNK_SETTINGS = ("siren_frequency", "conv_features", "normalise_inputs", "thermometer", "strided")
_DENSE_HEAD_SETTINGS = ("matmul_mode", "dueling", "action_term", "head_rank")


class Settings(run.ReplayOptions, run.EpsilonOptions, run.LeoOptions, leo.Settings):
    """Q-map: LEO with a convolutional head."""

    help_section = Section.NETWORK

    width: run.Count = 32
    """Channels of each convolution."""
    layers: run.Count = 1
    """Number of convolutions."""
    reach: run.Count | None = None
    """Number of cells over which values propagate. None is the map's height plus its width."""

    def idle(self, task: leo.envs.Task, run: Any) -> Idle:
        yield from super().idle(task, run)
        yield from (
            (name, "a Q-map has no dense trunk or head") for name in _DENSE_TRUNK_SETTINGS + _DENSE_HEAD_SETTINGS
        )


def build(task: leo.envs.Task, config: Settings, key: PRNGKeyArray) -> Leo:
    options: dict[str, Any] = dict(
        layer_norm=config.layer_norm, bounded=task.goals.bounded_mask, initial_value=config.initial_value
    )
    network = nets.QMap(task.example_obs, *task.sizes, config.width, config.layers, config.reach, **options, key=key)
    return Leo(
        learner=config.make_learner(network, config.updates),
        objective=agents.AllGoalsTD(config.gamma, **config.td_options),
        explore=agents.EpsilonGreedy(config.epsilon),
    )


PRESETS = leo.load_presets("q_map")
recipe = leo.Recipe("q_map", Settings, build, PRESETS, source=run.replayed)

if __name__ == "__main__":
    leo.main(recipe)
