import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import chex
import pytest
from support import TINY, list_arrays, make_flags

import leo
from leo.cli.flags import parse_settings
from leo.run import sweeps


@pytest.fixture(autouse=True)
def temporary_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_save_and_evaluate(cli):
    code, out, err = cli("train", "LEO-PQN", *make_flags(**TINY | {"steps": "1e3", "env": "GridWorld"}))
    (run,) = Path("runs").iterdir()
    assert (code, out) == (0, "") and "steps/s" in err and leo.load(run).step == 1024
    report = json.loads(cli("eval", run, "--json", "--episodes", 2, "--max-steps", "1e1")[1])
    assert list(report["per_goal"]) == list(leo.envs.make("gridworld", size=4).goals.names)
    assert report["mean_success"] == pytest.approx(sum(report["per_goal"].values()) / len(report["per_goal"]))
    assert "policy random" in cli("eval", run, "--policy", "Random")[1]


@pytest.mark.parametrize(
    "command, message",
    [
        ("trian", "Nearest: train"),
        ("train", "Name a recipe"),
        ("train leo_pnq", "Nearest: leo_pqn"),
        ("train missing.py", "no file missing.py"),
        ("train leo_pqn --env crafter", "Nearest: craftax"),
        ("train leo_pqn --env missing:task", "No module named 'missing'"),
        ("train leo_pqn --preset papre", "Nearest: paper"),
        ("train leo_pqn --gamma 1.5", "gamma should be less than or equal to 1, but is 1.5"),
        ("train leo_pqn --gamma nan", "gamma should be a finite number"),
        ("train leo_pqn --num-envs 0", "num_envs should be greater than or equal to 1"),
        ("train leo_pqn --steps 1.5", "valid integer"),
        ("train leo_pqn --minibatch-size 1e6", "minibatch_size is 1000000, but a rollout gives only"),
        ("train leo_pqn --optimizer adamm", "Nearest: adam"),
        ("train leo_pqn --goals tools/*", "No goal matches"),
        ("train leo_pqn --shards 3", "not divisible"),
        ("train leo_pqn --maze-density 1", "no two connected"),
        ("train dual_leo_pqn --alpha 2", "alpha should be less"),
        ("train pqn_her --her-goals 2 --her-random-share 0.9", "rounds to no achieved goals"),
        ("train leo_pqn --env point-maze", "These recipes do: leo_metric, leo_td3"),
        ("train leo_td3 --env gridworld", "These recipes do: leo_pqn"),
        ("train leo_pqn --seed 2147483647 --seeds 2", "Seeds must be below"),
        ("train ppo --minibatch-size 1", "must be at least 2"),
        (
            "train leo_pqn --loop-escape-in-training",
            "loop_escape_in_training would have no effect, since loop_escape_steps is 0",
        ),
        ("train dual_leo_ppo --post-goal-random-steps 8", "no effect, since PPO learns only"),
        ("train pqn --loop-escape-steps 5", "PQN has no all-goals network"),
        ("train leo_pqn --conv-features 8", "conv_features would have no effect"),
        ("train dual_leo_pqn --teacher.thermometer", "teacher.thermometer would have no effect"),
        ("train dual_leo_pqn --mix max --alpha 0.5", "alpha would have no effect, since mix is max"),
        ("train dual_leo_ppo --clone-policy 0 --clone-temperature 1", "clone_temperature would have no effect"),
        ("train pqn_her --her random --her-random-share 0.5", "her_random_share would have no effect"),
        ("train pqn --replay-size 5000", "replay_size would have no effect"),
        ("train pqn --replay-sequences 2 --replay-size 50", "replay_size must hold one rollout"),
        ("train leo_pqn --steps 2048 --evals 3", "only 2 updates"),
        ("train leo_td3 --maze-size 5", "a setting of gridworld"),
        ("train leo_td3 --replay-sequences 0", "from replay alone"),
        ("train leo_pqn --gamma 0.5 2", "gamma should be less"),
        ("train leo_pqn --out a b", "out takes one value"),
        ("train leo_pqn --data missing.npz", "There is no data at"),
        ("train leo_pqn --init missing", "no file or directory missing"),
        ("train leo_pqn --steps 1e15", "steps"),
        ("train leo_pqn --seeds 1e9", "seeds"),
        ("train leo_pqn --replay-sequences 2 --replay-size 1e12", "replay_size"),
        ("train leo_pqn --env gridworld-pixels --replay-sequences 2 --replay-size 1e9", "lower replay_size"),
        ("resume .", "not a run directory"),
        ("eval nowhere", "no file or directory nowhere"),
        ("plot . --out a.png", "not a run directory"),
        ("goals gridwrold", "Nearest: gridworld"),
    ],
)
def test_bad_input_is_reported_and_writes_nothing(command, message, cli):
    code, out, err = cli(*command.split())
    assert code == 2 and not out and message in " ".join(err.replace("│", "").split())
    assert not list(Path().iterdir())


def test_several_values_make_a_sweep():
    recipe = leo.run.find_recipe("dual_leo_pqn")
    overrides = parse_settings(recipe, "", "--teacher.gamma 0.5 0.9 --goals a b --steps 1e3 2e3 --out runs/s".split())
    points = [recipe.configure(**point) for point in sweeps.expand_sweep(recipe, overrides)]
    assert [(p.teacher.gamma, p.steps, p.goals) for p in points] == [
        (g, n, ("a", "b")) for g in (0.5, 0.9) for n in (1000, 2000)
    ]
    assert points[1].out == Path("runs/s/teacher.gamma=0.5,steps=2000")


def test_goals_are_listed(cli):
    assert cli("goals", "point-maze", "--goals", "point/0_1*")[1] == "1 point/0_1\n6 point/0_10\n7 point/0_11\n"


def test_recipe_runs_as_a_script():
    script = Path(leo.run.find_recipe("pqn_her").build.__code__.co_filename)
    subprocess.run([sys.executable, script, *make_flags(**TINY, out="run")], check=True)
    assert leo.load("run").recipe == "pqn_her"


def test_version_is_printed(cli):
    assert cli("--version") == (0, f"leo-rl {metadata.version('leo-rl')}\n", "")


def test_renamed_copy_of_a_recipe_trains_to_the_same_weights(cli):
    source = Path(leo.run.find_recipe("leo_pqn").build.__code__.co_filename).read_text()
    Path("mine.py").write_text(source.replace('Recipe("leo_pqn"', 'Recipe("mine"'))
    for name in ("leo_pqn", "mine.py"):
        assert cli("train", name, *make_flags(**TINY, out=f"{name}-run"))[0] == 0
    chex.assert_trees_all_equal(
        *(list_arrays(leo.load(f"{name}-run", recipe=name).agent) for name in ("leo_pqn", "mine.py"))
    )


def test_unwrapped_gymnasium_environment_is_refused():
    env = type("Env", (), {"__module__": "gymnasium.core"})()
    with pytest.raises(leo.UsageError, match="Gymnasium environment"):
        leo.train("leo_pqn", env, out="run")


def test_importing_loads_nothing_heavy_and_starts_no_backend():
    check = (
        "import sys, leo.losses, leo.nets, leo.goals, jax._src.xla_bridge as bridge;"
        "heavy = {'craftax', 'orbax', 'tyro', 'matplotlib', 'pygame', 'pydantic', 'rich', 'leo.run'};"
        "print(heavy & set(sys.modules), bridge.backends_are_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set() False\n"
