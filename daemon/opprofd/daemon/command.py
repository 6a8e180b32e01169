"""`opprofd serve`."""

import os

from opprofd.daemon.options import ServeOptions


def serve(options: ServeOptions) -> None:
    """Run the long-lived daemon of a node."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or NumPy starts a spinning thread for each of the job's cores
    from opprofd.daemon.api.server import run_server

    run_server(options)
