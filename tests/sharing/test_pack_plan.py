"""Reading a pack's file, and choosing what starts next."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpctool import config as configuration
from hpctool.errors import HpctoolError, UsageError
from hpctool.payload import pack_file
from hpctool.payload.pack_file import Command
from hpctool.payload.pack_results import Result, Results
from hpctool.payload.pack_room import SETTLE_S, SETTLE_UNSEEN_S, Footprint, next_command
from hpctool.sharing import pack
from hpctool.submission.spec import JobSpec


def test_commands_are_named_by_their_line_and_may_state_their_memory():
    text = "# sweep\r\n\r\n  a --x 1\r\nb  # gpu-memory=6GB\necho ' # gpu-memory=1GB'\n"
    assert pack_file.parse(text, 2048) == [
        Command(3, "a --x 1", 2048),
        Command(4, "b", 6144),
        Command(5, "echo ' # gpu-memory=1GB'", 2048),
    ]


@pytest.mark.parametrize(
    ("line", "mib"),
    [
        ("a # gpu-memory=3GB, it's large", 3072),
        ("a # wide # --gpu_memory 1.5 GiB # for now", 1536),
        ("a\t#GPU mem:\u00a03G", 3072),
        ('a "it\'s" $# b#c # gpu-mem=3GB', 3072),
        ("a --gpu-memory=3GB # needs more gpu memory \\", None),
        (r'a "\" # gpu-memory=3GB" \# gpu-memory=3GB', None),
    ],
)
def test_a_size_counts_anywhere_in_the_comment_and_nowhere_else(line, mib):
    assert pack_file.parse(line)[0].memory_mib == mib


def warnings_for(workdir, text):
    (workdir / "runs.txt").write_text(text)
    return pack.read("runs.txt", JobSpec(), configuration.load()).warnings


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("a\nb > b.log 2>&1 &  # first\nc &\nwait", "^Line 2 ends with &.*\n.*\nNothing"),
        ("cd runs\na", "Line 1 would have no effect.*\nUse --chdir"),
        ("a\nexport A='b; c'", "Line 2 .*\nUse --env"),
        ("LR=0.1\na $LR", "Use --env"),
        ("module load cuda\nconda activate x\n. v/bin/activate", "(?s)--module.*--conda.*--venv"),
        ("a\nfor n in 1 2; do\nb $n\ndone", "Line 2 is not a whole command"),
        ("a\n\nb --name it's\nc", "Line 3 is not a whole command"),
        ("a &&\nb", "Line 1 is not a whole command"),
        ("#SBATCH \u2013\u2013time=5\na", "runs.txt:1: typographic"),
    ],
)
def test_refuses_lines_that_belong_in_a_script(workdir, text, complaint):
    with pytest.raises(HpctoolError, match=complaint):
        warnings_for(workdir, text)


def test_warns_of_doubtful_lines_only(workdir):
    sound = (
        "cd-hit\ncd a && b\nA=1 b '&'\na & b; wait\nsource run.sh\na \\&\nfor n in 1; do a; done;\n"
    )
    assert warnings_for(workdir, sound + "a --title '1 \u2013 2' # it\u2019s\ntouch ran") == ()
    assert not (workdir / "ran").exists()
    doubtful = "a \u2013lr 1\n#SBATCH --time=5\nCUDA_VISIBLE_DEVICES=1 a\nCUDA_VISIBLE_DEVICES=2 a"
    late, dash, devices = warnings_for(workdir, doubtful)
    assert late.startswith("runs.txt:2: sbatch ignores this directive")
    assert dash.startswith("Line 1 has the character '\\u2013'")
    assert devices.startswith("Line 3 overwrites CUDA_VISIBLE_DEVICES")


def test_only_a_requeued_job_keeps_what_it_had_completed(workdir, monkeypatch):
    def states_at_start(job, restarts):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        results = Results(workdir, pack_file.parse("a\nb"), None)
        states = [result.state for result in results.by_line.values()]
        results.by_line |= {1: Result(1, "a", "completed", 0), 2: Result(2, "b", "stopped", 0)}
        results.store()
        return states

    assert states_at_start("7", "") == ["waiting", "waiting"]
    assert states_at_start("7", "1") == ["completed", "waiting"]
    assert states_at_start("8", "1") == ["waiting", "waiting"]


def test_released_results_open_whole_and_keep_their_keys(workdir, monkeypatch):
    text = (Path(__file__).parent / "released/format-1/results.json").read_text()
    (workdir / "results.json").write_text(text)
    released = json.loads(text)
    monkeypatch.setenv("SLURM_JOB_ID", released["job_id"])
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    commands = pack_file.parse("\n".join(row["command"] for row in released["commands"]))
    Results(workdir, commands, released["source"]).store()
    again = json.loads((workdir / "results.json").read_text())
    assert again.keys() >= released.keys()
    assert again["commands"][0].items() >= released["commands"][0].items()
    assert [row["state"] for row in again["commands"]] == ["completed", "waiting", "waiting"]


def test_results_are_not_rewritten_for_each_event(workdir, monkeypatch):
    clock = [0]
    monkeypatch.setattr("hpctool.payload.pack_results.time.monotonic", lambda: clock[0])
    results = Results(workdir, pack_file.parse("a"), None)
    stored = []
    for clock[0], state in [(0, "running"), (0.5, "completed"), (2, "completed")]:
        results.by_line[1] = Result(1, "a", state)
        results.store_if_due()
        stored += [json.loads((workdir / "results.json").read_text())["commands"][0]["state"]]
    assert stored == ["running", "running", "completed"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("# nothing\n", "no command"),
        ("a\nb # gpu-memory=six", "Line 2: 'six' is not an amount"),
        ("a \\\n --lr 1", "Line 1: a command cannot go on"),
        ("a\0b", "binary"),
        ("a" * 30_001, "longer than"),
        ("a\n" * 5001, "5000 at most"),
    ],
    ids=lambda value: value[:20],
)
def test_refuses_a_bad_list(text, complaint):
    with pytest.raises(UsageError, match=complaint):
        pack_file.parse(text)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(["\n", "\r", " # gpu-memory=", "1GB", "\\", "#"]) | st.text()))
def test_any_text_gives_commands_that_stand_on_their_lines_or_a_refusal(pieces):
    text = "".join(pieces)
    try:
        commands = pack_file.parse(text)
    except UsageError:
        return
    assert all(pack_file.lines(text)[each.line - 1].startswith(each.text) for each in commands)


def running(stated=None, holds=0, computing=True):
    footprint = Footprint(Command(0, "", stated), grew_at=0)
    footprint.observe(0, holds, computing=computing)
    return footprint


def chosen(waiting_mib, footprints, now=0, largest=0):
    waiting = [Command(line, "", mib) for line, mib in enumerate(waiting_mib, 1)]
    found = next_command(
        waiting, footprints, now=now, capacity_mib=100, largest_seen_mib=largest, headroom=0.25
    )
    return found and found.line


def test_a_small_command_overtakes_one_that_does_not_fit():
    assert chosen([60, 50], [running(50)]) == 2
    assert chosen([60], [running(50)]) is None


def test_a_command_above_its_stated_memory_counts_as_it_is():
    assert chosen([50], [running(10, holds=60)]) is None


def test_nothing_starts_beside_a_command_of_unknown_size_until_it_has_settled():
    assert chosen([10], [running()], now=1000) is None
    assert chosen([10], [running(holds=20)], now=SETTLE_S - 1) is None
    assert chosen([10], [running(holds=20)], now=SETTLE_S) == 1
    loading = running(holds=20, computing=False)
    assert chosen([10], [loading], now=SETTLE_S) is None
    assert chosen([10], [loading], now=SETTLE_UNSEEN_S) == 1


def test_an_unknown_size_is_taken_from_the_largest_so_far_with_headroom():
    assert chosen([None], [running(holds=40)], now=SETTLE_S, largest=40) == 1
    assert chosen([None], [running(holds=40)], now=SETTLE_S, largest=41) is None
    assert chosen([None], [running(10)]) is None
