def serve() -> None:
    """Run the long-lived node daemon."""
