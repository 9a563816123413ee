"""What the clusters make of their options and of Slurm's answers, and what the supervisor does about an eviction."""

import subprocess
from datetime import timedelta

import pytest
from scripted_ranks import CLUSTER, USER, play

import nbddp
from nbddp._cluster import task_variables
from nbddp._cluster.base import Conditions, Eviction, Transfer
from nbddp._cluster.nodes import addresses
from nbddp._cluster.nodes.agent_messages import Interface, NodeInfo
from nbddp._cluster.slurm import slurm_commands
from nbddp._cluster.slurm.job_settings import Demand, JobSettings, check_options


def settings(gpu=None, cpus=None, setup=(), python="python", **options):
    return JobSettings(2, check_options(options), gpu, cpus, setup, python)


def test_the_job_follows_from_nprocs_and_the_options():
    asked = settings("a100", time=timedelta(seconds=61), exclusive=True, qos=None, gres="scratch:5", job_name="a b")
    assert set(asked.arguments(Demand(4, 4))) == {
        *("--nodes=2", "--ntasks-per-node=4", "--gres=gpu:a100:4,scratch:5", "--time=2", "--exclusive"),
        "--job-name=a b",
    }
    own = settings(cpus=16, gpus_per_node=8).arguments(Demand(4, 4))
    assert {"--cpus-per-task=16", "--ntasks-per-node=1", "--gpus-per-node=8"} < set(own) and "gres" not in str(own)


def test_the_set_up_lines_are_shell_and_the_python_is_text(tmp_path):
    (python := tmp_path / "a $(b) 'c'").write_text('#!/bin/sh\necho "$SET $1"; cat')
    python.chmod(0o755)
    script = settings(setup=("echo noise; cat", "export SET=yes # comment"), python=f"~/{python.name}").script(["$x"])
    env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    done = subprocess.run(["bash", "-c", script], input="stream", capture_output=True, text=True, env=env, timeout=30)
    assert (done.stdout, done.stderr) == ("yes $x\nstream", "noise\n")


@pytest.mark.parametrize(
    "options",
    [
        *({"nodes": 0}, {"gpu": 4}, {"gpu": "4"}, {"cpus": "8"}, {"cpus": 8, "cpus_per_task": 2}, {"array": "1-9"}),
        *({"--x": 1}, {"time": 1.5}, {"setup": [3]}, {"idle": -1}, {"timeout": float("nan")}, {"python": ""}),
    ],
)
def test_bad_options_of_slurm(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        nbddp.SlurmCluster(**options)


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "me@-x", "a b", "a;b", "$(a)", "a`b`", "a\n", "", "a'b", 3])
def test_a_host_is_never_an_option_or_shell(host):
    with pytest.raises(ValueError, match="is no host"):
        nbddp.SSHCluster([host])


@pytest.mark.parametrize("given", [{"hosts": []}, {"hosts": ["a", "a"]}, {"python": "-c"}, {"python": "a\nb"}])
def test_bad_options_of_ssh(given):
    with pytest.raises((TypeError, ValueError), match=next(iter(given))):
        nbddp.SSHCluster(**{"hosts": "ssh://me@lab.org@[fe80::1%eth0]:22", **given})


def test_a_notebook_that_is_a_job_step_passes_no_task_on():
    env = dict.fromkeys(
        ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_JOB_ID", "SLURM_CONF", "SBATCH_ACCOUNT", "PMI_RANK"], "1"
    )
    assert list(task_variables.without(env)) == ["SLURM_JOB_ID", "SLURM_CONF", "SBATCH_ACCOUNT"]
    assert list(slurm_commands.environment(env)) == ["SLURM_CONF", "SBATCH_ACCOUNT"]


@pytest.mark.parametrize(
    ("state", "printed", "ending"),
    [
        ("COMPLETING", "*** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", "TIMEOUT"),
        ("COMPLETING", "*** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", "CANCELLED"),
        ("RUNNING", "*** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", None),
        ("RUNNING", "error: Detected 1 oom_kill event in StepId=7.0", "OUT_OF_MEMORY"),
        ("NODE_FAIL", "*** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", "NODE_FAIL"),
        ("COMPLETING", "", None),
    ],
)
def test_how_a_job_has_ended(state, printed, ending):
    found = slurm_commands.JobInfo(state, "", None, 0, 0, "", False, 1, 1, "")
    assert slurm_commands.ending(found, printed) == ending


def node(known_as, **interfaces):
    listed = [Interface(name, address, "255.255.255.0") for name, address in {"lo": "127.0.0.1", **interfaces}.items()]
    return NodeInfo("host", known_as, listed, 1, False)


def test_the_first_nodes_address_is_one_that_the_others_reach():
    second = node("127.0.1.1", docker0="172.17.0.1", eth0="10.0.0.2", ib0="10.9.0.2")
    inner = {"docker0": "172.17.0.1", "eth0": "10.0.0.1", "ib0": "10.9.0.1"}
    assert addresses.of_the_first([node("127.0.1.1", **inner), second], None) == "10.0.0.1"
    assert addresses.of_the_first([node("203.0.113.5", wan="203.0.113.5", **inner), second], None) == "10.0.0.1"
    assert addresses.of_the_first([node("10.9.0.1", **inner), second], None) == "10.9.0.1"
    assert addresses.of_the_first([node("10.0.0.1", **inner), second], "ib0") == "10.9.0.1"
    assert addresses.of_the_first([node("10.5.0.1", eth0="10.5.0.1"), second], None) == "10.5.0.1"  # routed
    assert addresses.of_the_first([second], None) == "127.0.0.1"


PREEMPTED = Eviction("The job is being preempted.", 60)


def test_an_eviction_leaves_slow_steps_the_time_to_end():
    slow = [(0, rank, "steps_every", 20) for rank in range(2)]
    job = play("launch", [*slow, (1, CLUSTER, Conditions(eviction=PREEMPTED))])
    assert job.status.outcome.startswith("The job is being preempted. Stopped between two iterations")
    assert job.outcome.eviction and job.outcome.returned


@pytest.mark.parametrize(
    ("eviction", "attempts"),
    [(PREEMPTED, 2), (PREEMPTED._replace(is_final=True), 1), (PREEMPTED._replace(is_time_limit=True), 1)],
)
def test_it_queues_again_unless_that_was_not_meant_or_would_get_no_further(eviction, attempts):
    job = play("launch", [(1, CLUSTER, Conditions(eviction=eviction))], steps=50, max_restarts=3)
    assert len(job.attempts) == attempts and job.status.state == ("finished" if attempts > 1 else "stopped")


def test_a_stop_waits_for_the_answers_that_are_behind_a_transfer():
    checkpoint = Conditions(transfer=Transfer("gpu1", False, 1, 100))
    script = [
        (1, CLUSTER, checkpoint),
        (1, 0, "lags", 40),
        (2, USER, 1),
        (20, 0, "lags", 0.001),
        (44, CLUSTER, Conditions()),
    ]
    assert play("launch", script).status.outcome.startswith("Stopped between two iterations")
