from opprofd.cli import options


def ps(connection: options.Connection, json: options.Json = False) -> None:
    """List Python and GPU processes. It shows which of them can be profiled."""
    from opprofd.cli.output import print_json
    from opprofd.cli.views.candidates import candidate_rows, print_candidates
    from opprofd.cli.views.console import make_console

    with connection.client() as client:
        listing = client.processes()
    rows = candidate_rows(listing.processes)
    if json:
        print_json({"host": listing.host, "processes": rows})
    else:
        print_candidates(rows, make_console())
