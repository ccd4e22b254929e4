import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpctool.errors import HpctoolError
from hpctool.slurm import directives, gres, log_paths, options, request, values
from hpctool.slurm.gres import Gres
from hpctool.slurm.options import Option

quick = settings(derandomize=True, max_examples=300, deadline=None)


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        *[("90", 90), ("10:00", 10), ("0:01", 1), ("1:00:01", 61), ("1-12", 2160)],
        *[("1-0:5", 1445), ("0", math.inf), ("UNLIMITED", math.inf), ("2h", None), ("1.5", None)],
    ],
)
def test_time_limits(text, minutes):
    assert values.time_limit_minutes(text) == minutes


@pytest.mark.parametrize(
    ("text", "mib"), [("500", 500), ("2gb", 2048), ("1025K", 2), ("1.5G", None), ("4GiB", None)]
)
def test_memory(text, mib):
    assert values.memory_option_mib(text) == mib


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(null)", []),
        ("gres/gpu:a100_3g.20gb", [Gres("gpu", "a100_3g.20gb", 1)]),
        ("gres:gpu:2080ti:2,nvme:200", [Gres("gpu", "2080ti", 2), Gres("nvme", None, 200)]),
        ("gpu:a100:4(S:0,1),mps:400", [Gres("gpu", "a100", 4), Gres("mps", None, 400)]),
        ("bandwidth:lustre:no_consume:4G", [Gres("bandwidth", "lustre", 4 << 30)]),
        ("gpu:(null):3(IDX:0,2-3)", [Gres("gpu", None, 3, (0, 2, 3))]),
        ("gpu:0(IDX:N/A),tmp(CNT:5)", [Gres("gpu", None, 0), Gres("tmp", None, 5)]),
        ("shard:5(-/5,5/5,0/5)", [Gres("shard", None, 5, (1,), (None, 5, 0))]),
    ],
)
def test_generic_resources(text, expected):
    assert list(gres.parse(text)) == expected


def test_typed_tres_is_not_counted_twice():
    assert gres.total(gres.from_tres("cpu=2,gres/gpu=2,gres/gpu:a100=2")) == 2


def test_host_lists_keep_their_order():
    assert values.expand_hosts("z[09-10],a1") == ["z09", "z10", "a1"]


def test_log_patterns():
    assert log_paths.fill("%x-%5j-%%-%a", {"x": "a", "j": "12"}) == "a-00012-%-%a"
    assert log_paths.fill("\\%j", {"j": "12"}) == "%j"


@pytest.mark.parametrize(
    ("header", "gpus"),
    [
        ("#SBATCH -N2 --gres=gpu:a100:2,nvme:5", 4),
        ("#SBATCH --gres=gpu:2\n#SBATCH --gres=nvme:5", 0),
        ("#SBATCH -n3 --tres-per-task=cpu=2,gres/gpu:1", 3),
        ("#SBATCH -N2 --tasks-per-node=2 --gpus-per-task=l4:1", 4),
        ("#SLURM -HG3", 3),
        ("#SBATCH --container-image a\\#b -G1", 1),
        ("#SBATCH --gres=gpu:1\nls\n#PBS -l naccelerators=2", 2),
        ("#SBATCH --gres=gpu:1 --ignore-pbs\n#PBS -l naccelerators=2", 1),
    ],
)
def test_gpus_asked_for(header, gpus):
    (only,) = request.resolve(directives.read(f"#!/bin/sh\n{header}\n"), [[]], {})
    assert only.gpus == gpus


@quick
@given(st.text(st.characters(exclude_characters="\n\r\0"), min_size=1))
def test_any_value_survives_a_directive(value):
    option = Option("comment", value)
    assert directives.read(f"#!/bin/sh\n{directives.line_for(option)}\n").components == [[option]]


PIECES = ["\n#SBATCH ", "\n#PBS ", "\n#BSUB ", "\n", " ", "hetjob", "--", "-", "=", ":", ",", "'"]
PIECES += ['"', "\\", "#", "-l", "nodes", "gpus", "gres", "gpu", "mem", "N", "J", "0", "2", "²"]


@quick
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_header_is_read_or_explained_and_survives_an_edit(text):
    script = f"#!/bin/sh\n#SBATCH --mem=1\n#SBATCH {text}"
    try:
        header = directives.read(script)
    except HpctoolError as error:
        assert error.message.startswith("script:")
        return
    assert all(each.gpus >= 0 for each in request.resolve(header, [[]], {}))
    if all(option.name in options.TAKES_VALUE for group in header.components for option in group):
        kept = [[option for option in group if option.name != "mem"] for group in header.components]
        assert directives.read(directives.edited(script, drop={"mem"})).components == kept
