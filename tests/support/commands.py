"""Runs real commands for tests and benchmarks, and waits for their effects."""

import json
import os
import subprocess
import sysconfig
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
HPCTOOL = str(Path(sysconfig.get_path("scripts"), "hpctool"))
#: Generous, since tests share their machine. Nothing waits this long unless it is about to fail.
PATIENCE_S = 180

_FOREIGN = ("SLURM", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SINFO_", "SACCT", "SCANCEL_")
_FOREIGN += ("SCONTROL_", "HPCTOOL_", "CUDA_", "APPTAINER", "SINGULARITY", "PYTORCH_IMAGE")
_FOREIGN += ("VIRTUAL_ENV", "CONDA_DEFAULT_ENV", "PYTHONUNBUFFERED")


class Result(subprocess.CompletedProcess):
    def json(self):
        return json.loads(self.stdout)

    @property
    def output(self):
        return self.stdout + self.stderr


def run(*command, check=True, env=None, timeout=PATIENCE_S, input=None, **options):
    """Run a command to its end and return its `Result`, as text.

    `env` is laid over this process's environment; a value of None removes the variable.
    With `check`, a failure raises an AssertionError that shows the output.
    """
    words = [str(word) for word in command]
    options.setdefault("stdin", subprocess.DEVNULL if input is None else None)
    done = subprocess.run(
        words,
        env=overlaid(env),
        input=input,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        **options,
    )
    result = Result(words, done.returncode, done.stdout, done.stderr)
    assert not (check and done.returncode), f"{words} exited {done.returncode}:\n{result.output}"
    return result


def run_hpctool(*arguments, **options):
    """`run` for the installed `hpctool` command."""
    return run(HPCTOOL, *arguments, **options)


def overlaid(env):
    merged = {**os.environ, **(env or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def wait_until(condition, what="the condition", timeout=PATIENCE_S):
    """Poll `condition()` until it gives something true, and return that."""
    deadline, pause = time.monotonic() + timeout, 0.05
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {timeout} s in vain for {what}."
        time.sleep(pause)
        pause = min(pause * 1.3, 0.5)
    return value


def isolate(folder):
    """Cut this process off from any real cluster, and from its user's files and settings."""
    for name in [name for name in os.environ if name.startswith(_FOREIGN)]:
        del os.environ[name]
    # Slurm's commands fail at once on an empty file. For a missing one they wait a minute.
    (folder / "no-cluster.conf").touch()
    os.environ.update(private_places(folder))
    os.environ.update(
        SLURM_CONF=str(folder / "no-cluster.conf"),
        XDG_CACHE_HOME=str(ROOT / ".cache"),
        PATH=os.pathsep.join([str(Path(HPCTOOL).parent), os.environ["PATH"]]),
    )


def private_places(folder):
    """The variables that put everything of one user's under `folder`."""
    (folder / "home").mkdir(exist_ok=True)
    places = {
        "HOME": "home",
        "HPCTOOL_HOME": "hpctool",
        "XDG_CONFIG_HOME": "config",
        "XDG_STATE_HOME": "state",
        "XDG_DATA_HOME": "data",
        "HPCTOOL_SITE_CONFIG": "site/config.toml",
    }
    return {name: str(folder / place) for name, place in places.items()}
