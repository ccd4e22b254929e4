"""Generic resources (GPUs and their shares) in each spelling that Slurm reads or prints."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from hpctool.slurm import values

SHARE_KINDS = ("shard", "mps")
GPU_KINDS = ("gpu", *SHARE_KINDS)
_ITEM = re.compile(r"([^,()]+)(?:\(([^()]*)\))?")
_MOST_DEVICES = 1024

# Thousands of nodes or jobs have a handful of different GRES strings.
_remembered = lru_cache(maxsize=1024)


class Gres(NamedTuple):
    name: str
    type: str | None
    amount: int
    #: Slurm's own indices of the devices in use. They are not NVML's or CUDA's.
    indices: tuple[int, ...] = ()
    #: Shares in use on each GPU of the node, where Slurm says. None: that GPU is taken whole.
    used_per_gpu: tuple[int | None, ...] = ()

    def __str__(self) -> str:
        return ":".join(filter(None, (self.name, self.type, str(self.amount))))


@_remembered
def parse(text: str | None) -> tuple[Gres, ...]:
    """Read `gpu:a100:2(IDX:0,2),shard:8(0/4,2/4)`, `gres:gpu:2`, `gres/gpu=1`, `gpu` and so on."""
    if not text or not values.optional(text):
        return ()
    items = _ITEM.findall(text.replace(":(null)", ""))
    return tuple(_item(head.strip(), detail) for head, detail in items if head.strip())


def total(resources: Iterable[Gres], name: str = "gpu", type: str | None = None) -> int:
    return sum(g.amount for g in resources if g.name == name and type in (None, g.type))


def besides_gpus(text: str | None) -> list[Gres]:
    """What else a `--gres` asks for, such as a local disk."""
    return [item for item in parse(text) if item.name not in (*GPU_KINDS, "none")]


@_remembered
def from_tres(text: str | None) -> tuple[Gres, ...]:
    """The GRES in a TRES list. There, `gres/gpu=2` repeats the total of the typed entries."""
    found = parse(",".join(item for item in values.names(text) if item.startswith("gres/")))
    typed = {gres.name for gres in found if gres.type}
    return tuple(gres for gres in found if gres.type or gres.name not in typed)


def _item(head: str, detail: str) -> Gres:
    name, *rest = re.split("[:=]", re.sub("^gres[:/]", "", head))
    rest = [part for part in rest if part != "no_consume"]
    amount = _amount(rest[-1]) if rest else None
    if amount is not None:
        rest.pop()
    elif detail.startswith("CNT:"):
        amount = _amount(detail[4:])
    gres = Gres(name, rest[0] if rest and rest[0] else None, 1 if amount is None else amount)
    if detail.startswith("IDX:"):
        return gres._replace(indices=_indices(detail[4:]))
    shares = re.findall(r"(-|\d{1,9})/\d", detail, re.A)
    used = tuple(map(values.integer, shares))
    return gres._replace(
        indices=tuple(index for index, share in enumerate(used) if share),
        used_per_gpu=used,
    )


def _amount(text: str) -> int | None:
    match = re.fullmatch(r"(\d{1,18})([KMGTP]?)", text, re.A | re.I)
    return match and int(match[1]) << 10 * " KMGTP".index(match[2].upper() or " ")


def _indices(text: str) -> tuple[int, ...]:
    spans = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", text, re.A)
    return tuple(
        index
        for first, last in spans
        for index in range(int(first), min(int(last or first), _MOST_DEVICES) + 1)
    )
