"""Writes made-up windows to a recording as fast as it can, and says the number of each that it has added."""

import itertools
import os
import sys

from opprofd.analysis.recording import RecordingWriter
from tests.support.made_windows import sampled

writer = RecordingWriter(sys.argv[1])
for sequence in itertools.count(1):
    writer.add([sampled(sequence)])
    os.write(1, b"%d\n" % sequence)  # which ends the loop if the test has gone
