import os
import socket
import subprocess
import sys

import jax
import pytest
from support import TINY, assert_close, read_untimed_records

import leo
from leo.run.program import Program
from leo.settings import make_task

pytestmark = pytest.mark.slow
RUN = TINY | {"maze_steps": 5, "normalise_inputs": True, "optimizer": "radam", "eval_episodes": 1}
WORKER = """
import signal, sys, jax, leo
address, index, out, stop = sys.argv[1:]
loopback = dict(cluster_detection_method="deactivate", coordinator_bind_address=address)
jax.distributed.initialize(address, 2, int(index), **loopback)
interrupt = lambda record: record["step"] == int(stop) and signal.raise_signal(signal.SIGTERM)
try:
    leo.train("leo_pqn", out=out, distributed=True, evals=1, loggers=[interrupt], **{})
except leo.run.Stopped:
    print("stopped")
"""


@pytest.mark.parametrize(
    "name, overrides",
    [
        pytest.param(
            "dual_leo_ppo", {"memory": 4, "replay_sequences": 4, "rare_replay_sequences": 4}, marks=pytest.mark.long
        ),
        ("pqn_her", {}),
    ],
)
def test_sharded_update_equals_single_device_update(name, overrides):
    recipe, results = leo.run.find_recipe(name), []
    for shards in (1, 4):
        teacher = {"teacher": {"width": 16, "minibatch_size": 16, "optimizer": "radam"}} if "dual" in name else {}
        settings = recipe.configure(**RUN, **teacher, **overrides, shards=shards)
        program = Program(recipe, make_task(settings), settings)
        state = program.advance(program.compile(program.start), 0, 2, True)[0]
        assert len({shard.index for shard in state["actors"]["ended"].addressable_shards}) == shards
        results.append(jax.device_get(state))
    assert_close(*results, tolerance=1e-4)


def test_seeds_are_spread_over_the_devices():
    recipe = leo.run.find_recipe("pqn")
    settings = recipe.configure(**TINY, seeds=3, shards=2)
    shapes = Program(recipe, make_task(settings), settings).shapes
    assert [{d.id for d in shapes[seed]["actors"]["ended"].sharding.device_set} for seed in range(3)] == [
        {0, 1},
        {2, 3},
        {0, 1},
    ]


@pytest.mark.long
def test_two_processes_train_save_and_resume(tmp_path):
    def run_two_processes(stop):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        env = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        commands = [[sys.executable, "-c", WORKER.format(RUN), address, n, tmp_path / "[two]", stop] for n in "01"]
        processes = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for command in commands]
        try:
            return [("stopped" in process.communicate(timeout=200)[0], process.returncode) for process in processes]
        finally:
            for process in processes:
                process.kill()

    assert run_two_processes("96") == [(True, 0)] * 2 and leo.load(tmp_path / "[two]").step == 96
    assert run_two_processes("0") == [(False, 0)] * 2
    single_process = leo.train("leo_pqn", out=tmp_path / "one", evals=1, **RUN)
    assert_close(leo.load(tmp_path / "[two]").agent, single_process.agent, tolerance=1e-3)
    assert [record["step"] for record in read_untimed_records(tmp_path / "[two]")] == list(range(32, 641, 32))
