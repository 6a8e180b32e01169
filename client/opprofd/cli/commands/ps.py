from opprofd.cli import options


def ps(connection: options.Connection, json: options.Json = False) -> None:
    """List Python and GPU processes. It shows which of them can be profiled."""
    from opprofd.cli.output import print_json
    from opprofd.cli.views.candidates import as_json, print_candidates

    with connection.client() as client:
        listing = client.processes()
    if json:
        print_json({"host": listing.host, "processes": list(map(as_json, listing.processes))})
    else:
        print_candidates(listing.processes)
