"""Plots of runs, GIFs of agents, and keyboard control. Matplotlib, Pillow and pygame are imported only when used."""

from leo.pictures.animation import gif, write_episode_gif
from leo.pictures.goal_graph import plot_goal_graph
from leo.pictures.keyboard import play
from leo.pictures.plots import curves, families, per_goal, timeline
from leo.pictures.style import save
from leo.pictures.value_map import value_map

__all__ = [
    "curves",
    "families",
    "gif",
    "per_goal",
    "play",
    "plot_goal_graph",
    "save",
    "timeline",
    "value_map",
    "write_episode_gif",
]
