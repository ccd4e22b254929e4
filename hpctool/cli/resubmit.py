"""`hpctool resubmit`: a recorded job again, corrected if you wish."""

import click

from hpctool.cli import options, output
from hpctool.cli.sbatch_words import SbatchCommand
from hpctool.cli.submit_view import announce, printing
from hpctool.diagnose import resubmit
from hpctool.diagnose.resubmit import Plan


@click.command("resubmit", cls=SbatchCommand)
@click.argument("job_id", metavar="JOBID", shell_complete=options.complete_job_id)
@click.option("--fix", is_flag=True, help="Change the resources as `hpctool diagnose` advises.")
@click.option("--dry-run", is_flag=True, help="Show what would change, and submit nothing.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before submitting a fix.")
@click.option("--no-check", is_flag=True, help="Skip the checks before the queue.")
@click.option("-W", "--wait", is_flag=True, help="Wait, and exit with the job's status.")
@click.option("--follow", is_flag=True, help="Like --wait, and print the log as it grows.")
@click.option("--parsable", is_flag=True, help="Print the job id alone.")
@options.backend_option
@options.json_option
def command(
    job_id: str,
    sbatch_options: tuple[str, ...],
    fix: bool,
    dry_run: bool,
    yes: bool,
    no_check: bool,
    wait: bool,
    follow: bool,
    parsable: bool,
    backend: str | None,
    as_json: bool,
) -> int:
    """Submit a recorded job again, with the same script, arguments and folder.

    Any option of sbatch changes the request. Of an array, only the tasks that failed run again.
    The old log is kept, and your files are left alone.

    \b
    Examples:
      hpctool resubmit 162841 --fix
      hpctool resubmit 162841 --time 4:00:00 -p gpu
    """
    flags = {"backend": backend, "submit.check": False if no_check else None}
    config = options.load_config().with_flags(flags)
    plan = resubmit.plan(config, job_id, fix=fix, options=sbatch_options)
    _show(plan)
    if dry_run or "test-only" in plan.job.wishes:
        _rehearse(plan, as_json)
        return 0
    asks = fix and plan.changes and not yes and output.is_interactive()
    if asks and not click.confirm("Submit it?", default=True, err=True):
        output.note("Nothing was submitted.")
        return 1
    result = resubmit.carry_out(config, plan)
    for copy in result.kept_logs:
        output.note(f"The old log is kept as {copy}")
    with printing(result.job_id):
        if as_json:
            output.print_json(result.to_json())
        else:
            unsaid = [text for text in result.submitted.warnings if text not in plan.job.warnings]
            submitted = result.submitted._replace(warnings=tuple(unsaid))
            announce(submitted, parsable=parsable, next_steps=not (wait or follow))
    if not (wait or follow):
        return 0
    from hpctool.cli.following import see_through

    cluster = result.submitted.cluster
    return see_through(config, result.job_id, show_log=follow, to_stderr=as_json, cluster=cluster)


def _show(plan: Plan) -> None:
    for reason in plan.reasons:
        output.note(output.wrap(reason))
    output.note(f"Changes from job {plan.resubmits}:" + " none" * (not plan.changes))
    for option, old, new in plan.changes:
        before, after = (_shown(value) for value in (old, new))
        output.note(f"  --{option}: {before} -> ", output.Styled(after, "bold"))
    for warning in plan.job.warnings:
        output.warn(warning)


def _shown(value: str | None) -> str:
    return "(not set)" if value is None else value or '""'


def _rehearse(plan: Plan, as_json: bool) -> None:
    if as_json:
        changes = [change._asdict() for change in plan.changes]
        nothing = {"job_id": None, "backend": None, "warnings": plan.job.warnings, "kept_logs": ()}
        output.print_json({**nothing, "resubmits": plan.resubmits, "changes": changes})
    else:
        output.note("Nothing was submitted.")
