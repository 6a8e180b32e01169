"""The .opprof file, which docs/internals/recording-format.md describes."""

from opprofd.analysis.recording.node_history import NodeHistory
from opprofd.analysis.recording.places import default_path, latest, tidy_recordings
from opprofd.analysis.recording.reader import Recording
from opprofd.analysis.recording.writer import RecordingWriter

__all__ = ["NodeHistory", "Recording", "RecordingWriter", "default_path", "latest", "tidy_recordings"]
