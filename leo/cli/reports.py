"""The commands that print tables: `eval` and `compare`. Their docstrings are their help."""

import contextlib
import json as json_format
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from leo import pictures, trained
from leo.checks import UsageError, require_positive
from leo.envs import TASK_REWARD
from leo.goals.goal_set import family
from leo.pictures.animation import validate_gif_path
from leo.storage import agent_file
from leo.trained.commands import get_reward_goals, match_goals
from leo.trained.comparison import ALL_GOALS
from leo.trained.evaluation import END_REASONS, EPISODES, select_scored_goals
from leo.trained.returns import RETURN_EPISODES


def evaluate(
    path: Path,
    /,
    goals: tuple[str, ...] = ("*",),
    episodes: int = EPISODES,
    max_steps: int | None = None,
    policy: str | None = None,
    loop_escape_steps: int | None = None,
    seed: int = 0,
    per_goal: bool = False,
    failure_gif: Path | None = None,
    return_command: str | None = None,
    return_episodes: int | None = None,
    json: bool = False,
    env: str | None = None,
    recipe: str | None = None,
) -> None:
    """Measure a trained agent's success rates, the reasons for its failures, and its return.

    Args:
        path: A run's directory, whose seeds are averaged, or one agent's file.
        goals: Names or patterns of the goals to evaluate.
        episodes: The number of episodes for each goal.
        max_steps: The step limit of an episode. For success rates the default is the run's --eval-max-steps, or
            else the larger of 512 and the environment's episode limit. For returns it is the whole episode.
        policy: A Dual agent's leo, uvfa or (for PQN) both; or random, as a baseline.
        loop_escape_steps: Overrides the run's setting. 0 disables loop escape.
        seed: The random seed of the episodes.
        per_goal: List every goal instead of every family.
        failure_gif: Write the first failed episode to this GIF.
        return_command: Also report the environment's reward while the agent pursues this command. Without it, the
            return of task_reward and of every other real-reward goal is reported.
        return_episodes: The number of episodes for each return. The default is 64.
        json: Print only JSON.
        env: Your own task, as module:function, if the run used one.
        recipe: Your own recipe's file, if the run used one.
    """
    failure_gif, task, evaluations, returns = failure_gif and validate_gif_path(failure_gif), env, {}, {}
    options: dict[str, Any] = {"max_steps": max_steps, "seed": seed, "loop_escape_steps": loop_escape_steps}
    with contextlib.redirect_stdout(sys.stderr):  # some environments print
        for file in agent_file.find_agent_files(path):
            agent = trained.load(file, task=task, recipe=recipe)
            task, policy = agent.task, agent.resolve_policy_name(policy)
            selected = {task.goals.names[i] for i in match_goals(task.goals, *goals)}
            return_goals = [name for name in get_reward_goals(task.goals) if name in selected]
            commands = {name: None if name == TASK_REWARD else name for name in return_goals}
            commands = commands if return_command is None else {return_command: None}
            if return_episodes is not None and not commands:
                raise UsageError("--return-episodes has no effect without a real-reward goal or --return-command.")
            if failure_gif:
                task.env.painter()  # fails before the evaluation, if the environment cannot be rendered
            count = RETURN_EPISODES if return_episodes is None else return_episodes
            for command, reward_goal in commands.items():
                values = agent.evaluate_return(count, command, reward_goal=reward_goal, policy=policy, **options)
                returns.setdefault(command, []).extend(values.tolist())
            if failure_gif or not commands or len(select_scored_goals(task.goals, goals)):
                record = failure_gif is not None
                evaluations[agent.seed] = agent.evaluate(
                    episodes, goals=goals, record_actions=record, policy=policy, **options
                )
        if failure_gif:
            _write_first_failure(evaluations.values(), failure_gif)
    report: dict[str, Any] = _summarise(evaluations) if evaluations else {}
    report |= {"returns": returns, "policy": policy}
    if json:
        return print(json_format.dumps(report, indent=1))
    if evaluations:
        _print_success(report, per_goal)
    for command, values in returns.items():
        spread = f"standard deviation {np.std(values):.4g}, {len(values)} episodes"
        print(f"Mean return for {command}: {np.mean(values):.4g} ({spread}, policy {policy})")


def compare(
    runs: list[Path],
    /,
    labels: tuple[str, ...] = (),
    goals: tuple[str, ...] = ("*",),
    top: int = 10,
    json: bool = False,
) -> None:
    """Compare the last evaluations of runs, with 95% bootstrap intervals over seeds.

    Args:
        runs: Directories of runs or sweeps. The first run is the baseline.
        labels: One for each run. Runs with the same label are pooled as seeds.
        goals: Names or patterns of the goals to compare.
        top: How many of the goals with the largest differences to list for each run.
        json: Print only JSON, with every goal.
    """
    require_positive(top=top)
    comparison = trained.compare_runs(*runs, labels=labels, goals=goals)
    notes = comparison.attrs["notes"]
    if json:
        return print(
            json_format.dumps({"rows": json_format.loads(comparison.to_json(orient="records")), "notes": notes})
        )
    means, by_goal = (comparison[(comparison.goal == ALL_GOALS) == is_mean] for is_mean in (True, False))
    baseline, *others = means.run
    rows = [
        (x.run, x.seed_count, f"{x.mean:.3f} [{x.low:.3f}, {x.high:.3f}]", _format_difference(x))
        for x in means.itertuples()
    ]
    _print_table(["Run", "Seeds", "Mean success", f"Difference from {baseline}"], rows)
    baseline_success = by_goal[by_goal.run == baseline].set_index("goal")["mean"]
    for label in others:
        differing = by_goal[(by_goal.run == label) & (by_goal.difference != 0)]
        largest = differing.sort_values("difference", key=abs, ascending=False, kind="stable").head(top)
        if rows := [
            (x.goal, f"{baseline_success[x.goal]:.3f}", f"{x.mean:.3f}", _format_difference(x))
            for x in largest.itertuples()
        ]:
            _print_table(["Goal", baseline, label, "Difference"], rows)
    for note in notes:
        print(note)


def _write_first_failure(evaluations: Iterable[trained.Evaluation], path: Path) -> None:
    for evaluation in evaluations:
        if failure := evaluation.find_failure():
            pictures.write_episode_gif(evaluation, path, *failure)
            return print(f"Wrote {path}: episode {failure[1]} of {failure[0]}, {evaluation.get_end_reason(*failure)}.")
    print(f"No episode failed, so {path} was not written.")


def _summarise(evaluations: dict[int, trained.Evaluation]) -> dict[str, Any]:
    """Return the statistics of the pooled episodes of every seed's evaluation."""
    import pandas

    first = next(iter(evaluations.values()))
    episodes = pandas.concat([evaluation.to_dataframe() for evaluation in evaluations.values()], ignore_index=True)
    fractions: Any = pandas.get_dummies(episodes.end_reason).assign(not_run=episodes.end_reason.isna())
    report: dict[str, Any] = {"mean_success": episodes.success.mean()}
    for name, keys in {"goal": episodes.goal, "family": episodes.goal.map(family)}.items():
        steps = episodes.step_count[episodes.success].groupby(keys).median()
        report[f"per_{name}"] = episodes.success.groupby(keys, sort=False).mean().to_dict()
        report[f"end_reasons_per_{name}"] = fractions.groupby(keys, sort=False).mean().to_dict("index")
        report[f"median_steps_per_{name}"] = steps.to_dict()
    per_seed = {seed: evaluation.mean_success for seed, evaluation in evaluations.items()}
    return report | {"per_seed": per_seed, "episodes": first.end_reasons.shape[1], "max_steps": first.max_steps}


def _print_success(report: dict[str, Any], per_goal: bool) -> None:
    unit = "goal" if per_goal else "family"
    fractions, steps = report[f"end_reasons_per_{unit}"], report[f"median_steps_per_{unit}"]
    reasons = [*END_REASONS, *(["not_run"] if any(row["not_run"] for row in fractions.values()) else [])]
    rows = [
        (name, *(f"{row[reason]:.3f}" for reason in reasons), f"{steps[name]:.0f}" if name in steps else "")
        for name, row in fractions.items()
    ]
    _print_table([x.replace("_", " ").capitalize() for x in (unit, *reasons, "steps")], rows)
    per_seed = report["per_seed"]
    seeds = "; " + ", ".join(f"seed {seed}: {x:.3f}" for seed, x in per_seed.items()) if len(per_seed) > 1 else ""
    details = f"{len(report['per_goal'])} goals, policy {report['policy']}{seeds}"
    print(f"Mean success: {report['mean_success']:.3f} ({details})")


def _format_difference(row: Any) -> str:
    return (
        ""
        if np.isnan(row.difference)
        else f"{row.difference:+.3f} [{row.difference_low:+.3f}, {row.difference_high:+.3f}]"
    )


def _print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    # A fixed width keeps long names from being truncated to the terminal's.
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)
    print()
