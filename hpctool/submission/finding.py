"""What a check found, and what follows from it."""

from collections.abc import Sequence
from typing import NamedTuple

from hpctool.errors import HpctoolError


class Finding(NamedTuple):
    problem: str
    fix: str
    #: The job cannot succeed as it is.
    is_certain: bool = True
    #: It is a partition's rule, which `sbatch --test-only` may pass although the job never starts.
    is_limit: bool = False


class Refused(HpctoolError):
    """The job would fail, or never start."""


def warnings_or_refusal(findings: Sequence[Finding]) -> list[str]:
    """Raises `Refused` if any of them is certain."""
    if certain := [finding for finding in findings if finding.is_certain]:
        raise Refused(
            "\n".join(f"{finding.problem}\n{finding.fix}" for finding in certain),
            "Nothing was queued. --no-check submits it anyway.",
        )
    return [f"{finding.problem} {finding.fix}" for finding in findings]
