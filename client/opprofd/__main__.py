"""The entry point, and the only module that knows both the command line and the daemon."""

from opprofd.cli.app import run_app
from opprofd.daemon.command import serve


def main() -> None:
    run_app(extra_commands=[serve])


if __name__ == "__main__":
    main()
