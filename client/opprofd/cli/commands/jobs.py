from opprofd.cli.options import Connection, JobName, Json, Top


def jobs(connection: Connection, job: JobName = None, top: Top = None, json: Json = False) -> None:
    """List the jobs that daemons profile or remember, each with its verdict across nodes."""
    from opprofd.analysis.report.dump import FailedNode
    from opprofd.cli.output import print_json, warn
    from opprofd.client.fleet.statuses import job_statuses

    with connection.fleet(job) as fleet:
        statuses, failed = job_statuses(fleet, job)
    for address, error in failed.items():
        warn(f"{address} is left out: {error}")
    if json:
        nodes = [FailedNode(address, error.cause, error.remedy or None) for address, error in failed.items()]
        print_json({"jobs": statuses[:top], "failed_nodes": nodes})
    else:
        from opprofd.cli.views.jobs import print_jobs

        print_jobs(statuses, top)
