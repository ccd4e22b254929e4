"""Checks before the queue: what is certain to fail is refused, and a doubt is a warning."""

from collections.abc import Callable

from hpctool.config import Config
from hpctool.slurm import associations, partitions, site
from hpctool.slurm.errors import SlurmError
from hpctool.slurm.request import Request
from hpctool.submission import check_cluster, check_script
from hpctool.submission.finding import Finding, warnings_or_refusal
from hpctool.submission.resolve import Resolved

_FRESH_ENOUGH_S = 600


def run(
    job: Resolved, config: Config, rehearse: Callable[[], object], *, needs_cluster: bool = True
) -> list[str]:
    """The warnings. Raises `Refused`. `rehearse` raises if Slurm would not take the job."""
    try:
        release, findings = site.describe(config).release, _against_cluster(job, config, rehearse)
    except SlurmError:
        if needs_cluster:
            raise
        release, findings = None, []
    return warnings_or_refusal([*check_script.findings(job, release), *findings])


def _against_cluster(
    job: Resolved, config: Config, rehearse: Callable[[], object]
) -> list[Finding]:
    requests = [request for request in job.requests if "clusters" not in request]

    def findings(max_age_s: float) -> list[Finding]:
        known = partitions.load(config, max_age_s=max_age_s)
        return [found for request in requests for found in check_cluster.findings(request, known)]

    # A remembered cluster is good enough to let a job through, but not to object to one.
    found = findings(_FRESH_ENOUGH_S) and findings(0)
    settings = site.describe(config).settings
    if "JobSubmitPlugins" in settings or "CliFilterPlugins" in settings:
        return [each._replace(is_certain=False) for each in found]  # They may rewrite the job.
    if any(each.is_certain and each.is_limit for each in found) and (qos := _lifting_qos(config)):
        requests = [Request({"qos": qos} | request) for request in requests]
        found = findings(_FRESH_ENOUGH_S)
    # Slurm has the last word: it may hide powered-down nodes, or its sbatch be a site's script.
    if any(each.is_certain and not each.is_limit for each in found) and _passes(rehearse):
        return [each for each in found if each.is_limit or not each.is_certain]
    return found


def _passes(rehearse: Callable[[], object]) -> bool:
    try:
        rehearse()
    except SlurmError:
        return False
    return True


def _lifting_qos(config: Config) -> str | None:
    """One that a job may get without naming it, and that a partition's limits do not bind."""
    if (entitled := associations.mine(config)) is None:
        return None
    implied = {
        name
        for each in entitled.associations
        for name in ([each.default_qos] if each.default_qos else each.qos)
    }
    return min(implied & associations.qos_above_partition_limits(config), default=None)
