import os
from pathlib import Path

import pytest

from hpctool import config
from hpctool.errors import ConfigError
from hpctool.payload import runtime
from tests.support.commands import HPCTOOL, run


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def test_each_layer_beats_the_one_before(hpctool, workdir):
    site = write(config.site_file(), "[submit]\npartition='s'\naccount='s'\nqos='s'\ncheck=false")
    user = write(config.user_file(), "\ufeff[submit]\r\npartition='u'\r\naccount='u'\r\nqos='u'")
    project = write(workdir / ".hpctool/config.toml", "submit.partition='p'\nsubmit.account='p'")
    (workdir / "below").mkdir()
    env = {"HPCTOOL_SUBMIT_PARTITION": "e"}
    shown = hpctool("config", "submit", "--json", env=env, cwd="below").json()["settings"]
    assert {key: (entry["value"], entry["origin"]) for key, entry in shown.items()} == {
        "submit.partition": ("e", "$HPCTOOL_SUBMIT_PARTITION"),
        "submit.account": ("p", str(project)),
        "submit.qos": ("u", str(user)),
        "submit.check": (False, str(site)),
    }
    script = hpctool("submit", "--wrap=true", "--dry-run", "-p", "flag", env=env).stdout
    assert "--partition=flag\n" in script
    assert "--account=p\n" in script


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "[submit]\npartiton='x'",
            "unknown key 'submit.partiton'. Did you mean 'submit.partition'",
        ),
        ("[recorder]\ninterval_s='fast'", "recorder.interval_s must be a number"),
        ("[recorder]\ninterval_s=0", "must be at least 0.1"),
        ("[recorder]\ninterval_s=nan", "must be a number"),
        ("backend='slurm'", "one of auto, pyslurm, commands"),
        ("[prices]\ngpu_hour={l4='cheap'}", "prices.gpu_hour must be a table of numbers"),
        ("[submit", "not valid TOML"),
        (b"\xe9", "not valid TOML"),
        ("#" * (2 << 20), "larger than 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_names_the_file_and_the_key(hpctool, text, expected):
    path = write(config.user_file(), text)
    result = hpctool("config", check=False)
    assert result.returncode == 1
    assert str(path) in result.stderr
    assert expected in result.stderr


def test_a_site_locks_keys_and_switches_commands_off(hpctool):
    write(
        config.site_file(),
        "[recorder]\ninterval_s=10\n"
        "[site]\nlocked=['recorder.interval_s', 'recorder.enabled']\ndisabled=['templates']",
    )
    write(config.user_file(), "[recorder]\ninterval_s=1\n[site]\nlocked=[]")
    result = hpctool("config", "--json", env={"HPCTOOL_RECORDER_INTERVAL_S": "2"})
    assert result.json()["settings"]["recorder.interval_s"]["value"] == 10
    assert result.stderr.count("only the site may set it") == 3
    flag = hpctool("submit", "--no-record", "--wrap=true", check=False)
    assert "This site fixes recorder.enabled" in flag.stderr
    assert "switched off" in hpctool("templates", check=False).stderr


@pytest.fixture
def give_away(monkeypatch):
    """Only root can change an owner, so for others `stat` names a stranger."""

    def give(path):
        if os.getuid() == 0:
            return os.chown(path, 65534, 65534)
        stat = Path.stat

        def as_theirs(asked, **options):
            real = stat(asked, **options)
            return (
                os.stat_result((*real[:4], os.getuid() + 1, *real[5:])) if asked == path else real
            )

        monkeypatch.setattr(Path, "stat", as_theirs)

    return give


def test_no_job_runs_code_from_another_users_records_folder(workdir, give_away):
    (workdir / "records").mkdir()
    give_away(workdir / "records")
    with pytest.raises(ConfigError, match="records belongs to another user"):
        runtime.install(workdir / "records")
    assert list((workdir / "records").iterdir()) == []


def test_a_copied_template_is_private_whatever_the_umask(workdir):
    run("bash", "-c", f"umask 0; {HPCTOOL} templates copy basic --project")
    made = [workdir / ".hpctool", *(workdir / ".hpctool").rglob("*")]
    assert [path.stat().st_mode & 0o777 for path in made] == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("theirs", ["", "config.toml", "templates/partials/run.j2"])
def test_another_users_project_folder_is_not_used_without_a_word(workdir, give_away, theirs):
    folder = write(workdir / ".hpctool/config.toml", "submit.qos='theirs'").parent
    write(folder / "templates/partials/run.j2", "echo theirs")
    give_away(folder / theirs)
    loaded = config.load()
    assert loaded.text("submit.qos") is None
    assert folder not in loaded.folders
    assert "belongs to another user" in loaded.notices[0]


def test_a_site_config_for_a_later_release_locks_nobody_out():
    write(config.site_file(), "submit.qos='long'\nsubmit.later=1\nsite.locked=['submit.later']")
    loaded = config.load()
    assert loaded.text("submit.qos") == "long"
    [notice] = loaded.notices
    assert "unknown key 'submit.later'" in notice


def test_paths_count_from_their_file(workdir):
    write(workdir / ".hpctool/config.toml", "records.dir='../records'\ntemplates.dirs=['~/t']")
    loaded = config.load()
    assert loaded.text("records.dir") == str(workdir / "records")
    assert loaded.texts("templates.dirs") == [str(Path.home() / "t")]
