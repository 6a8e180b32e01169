"""`--config FILE`: Paddle's profiler JSON and our own settings, in one file. See docs/reference/settings.md."""

from opprofd.cli.config.loading import Config, load_config

__all__ = ["Config", "load_config"]
