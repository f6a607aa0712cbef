"""Plots a goal graph as a tree that grows from left to right."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from leo.checks import UsageError, typed
from leo.pictures.style import create_figure
from leo.trained import GoalGraph
from leo.trained.goal_graph import group_variants

_MAX_UNMERGED_GOALS = 30
_FONT_SIZE = 8
_ROW_INCHES, _CHARACTER_INCHES, _GAP_INCHES, _LEGEND_INCHES = 0.36, 0.068, 0.35, 0.75


@dataclass
class _Node:
    label: str
    success: float
    children: list[_Node]


@typed
def plot_goal_graph(graph: GoalGraph) -> Any:
    """Plot `graph`, with each goal's median step count and success rate, and return the Matplotlib figure.

    Above 30 goals, connected or sibling goals whose names differ only after the last `_` share a node.
    """
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    if not graph.parents:
        raise UsageError(f"The agent achieved none of the {len(graph.unreached)} goals, so their graph is empty.")
    root, colours = _build_tree(graph), ScalarMappable(Normalize(0, 1), "YlGnBu")
    layout = _compute_layout(root)
    width = max(max(x + _get_width(node) for node, x, _, _ in layout) + _GAP_INCHES, 5)
    height = max(y for _, _, y, _ in layout) + _ROW_INCHES + _LEGEND_INCHES
    with create_figure(width, height) as figure:
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.15, width - 0.15), ylim=(height - _ROW_INCHES, -_ROW_INCHES))
        axes.axis("off")
        for node, x, y, (parent_x, parent_y) in layout:
            if node is not root:
                bend = x - _GAP_INCHES / 2
                axes.plot([parent_x, bend, bend, x], [parent_y, parent_y, y, y], color="#888888", linewidth=0.9)
            fill = "white" if node is root else colours.to_rgba(np.array(node.success))
            box = {"boxstyle": "round,pad=0.25", "facecolor": fill, "edgecolor": "#888888", "linewidth": 0.6}
            text_colour = "white" if node.success > 0.55 else "black"
            axes.text(x, y, node.label, va="center", fontsize=_FONT_SIZE, color=text_colour, bbox=box, linespacing=1)
        bar = figure.colorbar(
            colours, figure.add_axes((1.1 / width, 0.28 / height, 1.4 / width, 0.1 / height)), orientation="horizontal"
        )
        bar.ax.tick_params(labelsize=_FONT_SIZE)
        omitted = f"Not shown: {len(graph.unreached)} goals without a success." if graph.unreached else ""
        for x, text in [(0.15, "Success rate"), (2.7, omitted)]:
            figure.text(x / width, 0.28 / height, text, fontsize=_FONT_SIZE)
    return figure


def _build_tree(graph: GoalGraph) -> _Node:
    names = [*graph.parents, *graph.unreached]
    group_by_goal = dict(
        zip(names, group_variants(names) if len(graph.parents) > _MAX_UNMERGED_GOALS else names, strict=True)
    )
    children = defaultdict(list)
    for goal in sorted(graph.parents, key=lambda goal: graph.step_counts[goal]):
        children[graph.parents[goal]].append(goal)

    def build_nodes(goals: list[str]) -> list[_Node]:
        groups, nodes = defaultdict(list), []
        for goal in goals:
            groups[group_by_goal[goal]].append(goal)
        for group, members in groups.items():
            successors = []
            for member in members:  # the list grows as descendants of the same group join it
                for child in children[member]:
                    (members if group_by_goal[child] == group else successors).append(child)
            low, high = (round(f(graph.step_counts[goal] for goal in members)) for f in (min, max))
            name = members[0] if len(members) == 1 else f"{group} ({len(members)})"
            steps = f"{low} to {high} steps" if low < high else f"{low} step{'s' * (low != 1)}"
            success = statistics.mean(graph.success[goal] for goal in members)
            nodes.append(_Node(f"{name}\n{steps}", success, build_nodes(successors)))
        return sorted(nodes, key=_get_depth, reverse=True)

    return _Node("start", 0, build_nodes(children[None]))


def _compute_layout(root: _Node) -> list[tuple[_Node, float, float, tuple[float, float]]]:
    """Return each node with its x and y, and those of its parent, in inches. Each leaf has a row of its own."""
    layout = []

    def add_subtree(node: _Node, x: float, y: float, parent: tuple[float, float]) -> float:
        layout.append((node, x, y, parent))
        next_y = y
        for child in node.children:
            next_y = add_subtree(child, x + _get_width(node) + _GAP_INCHES, next_y, (x, y))
        return max(next_y, y + _ROW_INCHES)

    add_subtree(root, 0, 0, (0, 0))
    return layout


def _get_width(node: _Node) -> float:
    return _CHARACTER_INCHES * max(map(len, node.label.splitlines()))


def _get_depth(node: _Node) -> int:
    return 1 + max(map(_get_depth, node.children), default=0)
