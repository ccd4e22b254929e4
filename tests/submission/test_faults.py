"""No job is lost, doubled or changed, whatever fails around its submission."""

import os
import signal
from pathlib import Path

import pytest

from hpctool.records.store import Store
from tests.support.commands import HPCTOOL, wait_until

IMPATIENT = {"HPCTOOL_SLURM_TIMEOUT_S": 3}


def queued(cluster):
    return cluster.run("squeue", "-h", "-o", "%i").stdout.split()


def store():
    return Store(Path(os.environ["HPCTOOL_HOME"], "records"))


@pytest.mark.parametrize(
    "ending",
    ["echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1", "sleep 99"],
)
def test_a_lost_reply_is_found_and_never_resent(cluster, script, fake_program, ending):
    fake_program("sbatch", f'"$REAL" "$@" >/dev/null; {ending}')
    result = cluster.hpctool("submit", "-H", "--json", script("true"), env=IMPATIENT).json()
    assert queued(cluster) == [result["job_id"]]
    assert "queued all the same" in result["warnings"][0]


def test_a_lost_request_is_not_mistaken_for_an_earlier_job(cluster, script, fake_program):
    earlier = cluster.hpctool("submit", "-H", "--parsable", script("true")).stdout.split()
    fake_program("sbatch", "echo 'Socket timed out on send/recv operation' >&2; exit 1")
    result = cluster.hpctool("submit", "-H", "job.sh", check=False)
    assert (result.returncode, queued(cluster)) == (1, earlier)
    assert "not in the queue now" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_ending_hpctool_in_mid_submission(cluster, script, fake_program, workdir, number):
    fake_program("sbatch", '"$REAL" "$@" >id; while kill -0 $PPID; do sleep 0.1; done')
    process = cluster.start(HPCTOOL, "submit", "-H", script("echo whole"))
    job_id = wait_until(lambda: (workdir / "id").exists() and (workdir / "id").read_text().strip())
    process.send_signal(number)
    stdout, stderr = process.communicate()
    assert "Traceback" not in stderr
    assert number == signal.SIGKILL or f"Submitted job {job_id}" in stdout
    assert queued(cluster) == [job_id]
    cluster.run("scontrol", "release", job_id)
    cluster.wait(job_id, "COMPLETED")
    assert cluster.log(job_id) == "whole\n"
    assert wait_until(lambda: store().find(None, job_id)).record.manifest.name == "job.sh"


def test_a_dead_controller_is_an_error_and_its_jobs_survive(cluster, script, workdir):
    name = script("until [ -e go ]; do sleep 0.1; done; echo survived")
    job_id = cluster.hpctool("submit", "--parsable", name).stdout.strip()
    cluster.wait(job_id, "RUNNING")
    # The controller saves its jobs only every few seconds. The comment shows that it has.
    cluster.run("scontrol", "update", f"job={job_id}", "comment=saved-as-running")
    saved = Path(cluster.env["SLURM_CONF"]).parent.rglob
    wait_until(lambda: any(b"saved-as-running" in f.read_bytes() for f in saved("job_state")))
    controller = cluster.daemon_pid("slurmctld")
    os.kill(controller, signal.SIGSTOP)
    try:
        slow = cluster.hpctool("queue", env=IMPATIENT, check=False)
    finally:
        os.kill(controller, signal.SIGKILL)
    assert (slow.returncode, "within 3 s" in slow.stderr) == (1, True)
    down = cluster.hpctool("submit", name, env=IMPATIENT, check=False)
    assert (down.returncode, down.stdout) == (1, "")
    assert "Traceback" not in down.stderr
    cluster.up()
    assert queued(cluster) == [job_id]
    (workdir / "go").touch()
    cluster.wait(job_id, "COMPLETED")
    assert cluster.hpctool("logs", job_id).stdout == "survived\n"


def test_a_job_outlives_its_nodes_daemon(cluster, script, workdir):
    name = script(
        "#SBATCH -p t4 -G1", cluster.load(900, seconds=4), "until [ -e go ]; do sleep 0.1; done"
    )
    job_id = cluster.hpctool("submit", "--parsable", name).stdout.strip()
    cluster.wait_for_load(job_id)
    os.kill(cluster.daemon_pid("slurmd-t4-1"), signal.SIGKILL)
    cluster.up()
    wait_until(lambda: cluster.hpctool("report", job_id, "--json").json()["peak_gpu_memory_mib"])
    (workdir / "go").touch()
    cluster.wait(job_id, "COMPLETED")
    assert cluster.hpctool("report", job_id, "--json").json()["peak_gpu_memory_mib"] == 900


def test_fifty_submissions_at_once(cluster, script, workdir):
    submit = [HPCTOOL, "submit", "-H", "--parsable", script("true")]
    loop = 'for n in {0..49}; do { "$@" $n > id-$n || echo "$n failed"; } & done; wait'
    # Linux shares the CPU between sessions. In ours, these would starve the other worker's test.
    assert cluster.run("bash", "-c", loop, "-", *submit, start_new_session=True).output == ""
    ids = [(workdir / f"id-{number}").read_text().strip() for number in range(50)]
    assert sorted(ids) == sorted(queued(cluster))
    arguments = [store().find(None, job_id).record.manifest.arguments for job_id in ids]
    assert arguments == [(str(number),) for number in range(50)]


def test_records_that_cannot_be_written_cost_only_the_record(cluster, script, workdir):
    (workdir / "file").touch()
    env = {"HPCTOOL_HOME": workdir / "file/home"}
    result = cluster.hpctool("submit", "--follow", script("echo ran; exit 4"), env=env, check=False)
    assert (result.returncode, result.stdout.endswith("ran\n")) == (4, True)
    assert "will not be recorded" in result.stderr


def test_ctrl_c_while_waiting_leaves_the_job(cluster, script):
    process = cluster.start(HPCTOOL, "submit", "-H", "--wait", "--parsable", script("true"))
    job_id = process.stdout.readline().strip()
    assert "on hold" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate()
    assert (process.returncode, f"hpctool cancel {job_id}" in stderr) == (130, True)
    assert queued(cluster) == [job_id]


def test_a_closed_pipe_is_silent(cluster):
    job_id = cluster.sbatch("seq 500000")
    cluster.wait(job_id)
    result = cluster.run("bash", "-c", f"{HPCTOOL} logs {job_id} | head -1")
    assert (result.stdout, result.stderr) == ("1\n", "")


@pytest.mark.parametrize(
    ("option", "next_step"),
    [("--reservation=nonesuch", "scontrol show reservation"), ("--array=9999999", "MaxArraySize")],
)
def test_slurms_refusal_comes_with_a_next_step(cluster, option, next_step):
    refused = cluster.hpctool("submit", "--wrap=true", option, check=False)
    assert refused.returncode == 1
    assert next_step in refused.stderr
