"""How large a cost must be to become a finding. Shares are of the training thread's time unless they say otherwise.

A false alarm costs more than a miss, so each lies well above what healthy jobs show. What only tells one cause
from another stands beside the code that does so.
"""

from opprofd.common.units import SECOND

MIB = 2**20

# The weight at which a claim is a finding
WORTH_TELLING = 0.30  # unless its kind names another
PURE_WASTE = 0.15  # of work that does nothing for the training
LOST_TIME = 0.20  # in which a rank or its GPU is held up: by a compiler, the host, another rank or its clock
MOST = 0.5  # of what healthy jobs have plenty of

# Parts of some whole
NOTABLE = 0.05  # a smaller one is passed over
RUNS_OPERATORS = 0.2  # of a line's time; with less in them, it is plain Python
STEADY = 1 / 3  # of its threshold, which a share must reach in each third of the time
NEARLY_ALL = 0.9
ONE_PLACE = 0.98  # all the time in one place says nothing of a step

# How much must have been seen
LEAST_OBSERVED_NS = 3 * SECOND
LONG_NS = 120 * SECOND  # longer than one call, one wait for a rank or a passing load on the host should last
REPEATS = 3  # of a step or a compilation; torch.compile takes two to find out which shapes are dynamic
FEWEST_FOR_TREND = 5  # readings, or steps in one
SIGNIFICANCE = 3.0  # standard errors
FAILED_SAMPLES = 0.20  # of a source's samples

# checkpoint, small_operators, cpu_contention
SAVING_BYTES_A_SECOND = 8 * MIB  # while it is in a function of plain writes
CALL_OVERHEAD = 0.35  # of a line's time, in Python and in operators that touch no data
CALLS_BEYOND_OPTIMIZER = 5  # times the optimizer's such overhead
TINY_OPERATOR_NS = 15_000  # mean self time, in a trace file
CONTENTION = 0.35

# costly_operator, debug_mode, evaluation
COSTLY_OPTIMIZER = 0.67  # Adam can take half the step of a healthy model of linear layers
GROWING_COST = 1.1  # times as long a step, from each third of the time to the next
DEBUG_MODE = 0.08  # its own frames hold only a part of its cost

# memory_growth
GROWTH_BYTES = 32 * MIB
GROWTH_OF_SIZE = 0.05
GROWTH_RISING = 0.85  # of the readings
GROWTH_OFF_LINE = 0.15  # of the growth: how far a reading may lie from a straight line
GROWTH_OFF_LINE_UNBENT = 0.25  # the same, if the later half gained GROWTH_KEPT_UP of what the earlier did
GROWTH_KEPT_UP = 0.6
GROWTH_EXPLAINED = 0.4  # of the growth, which kept tensors must make up, and the other way round

# communication
SHORT_TRACE_NS = SECOND // 200  # in less, the ranks' jitter alone can make LOST_TIME
HOST_COMMUNICATION = 0.45  # collectives on the CPU overlap little, and take much of a small model's step
SMALL_MESSAGE_BYTES = MIB // 4

# hang
FEW_LINES = 12  # a window with NEARLY_ALL of its time in so few lines may be going nowhere
IDLE_CPU = 0.05  # cores
ASLEEP_CPU = 0.002  # cores, where no stacks show that it is in one place
POLL_CPU = 0.005  # cores, and as well
POLL_CPU_NS = 500_000  # in each round: a loop that takes more works between its sleeps
PAUSE_NS = 4 * SECOND  # too long for "no bottleneck", and a hang if it was never seen awake
HANG_NS = 10 * SECOND  # asleep, or busy where its steps are known to be far shorter
HANG_UNTIMED_NS = 30 * SECOND  # waiting for the GPU with steps of unknown length, or ended by a watchdog
HANG_STEPS = 3
WAKEUPS_A_SECOND = 1.5  # a loader that wakes this often is slow, not stuck

# slowdown: how many times as long a step has become
SLOWDOWN = 1.5
SLOWDOWN_ALIKE = 2.0  # within minutes, if no part of the step gained SLOWDOWN_SHIFT of its time
SLOWDOWN_SHIFT = 0.15
SLOWDOWN_SLIGHT = 1.2  # with LONG_NS on each side, or if one part grows steadily

# gpu_throttled
GPU_POWER_CAPPED_CLOCK = 0.50  # of the highest clock, which a healthy GPU at its power cap is well below
