"""The memory that Python shares with the native driver, as offsets in 64-bit words."""

from enum import IntEnum

LINE = 16  # words that different threads write lie this far apart: neighbouring cache lines travel in pairs
TRANSFER_BLOCK = 128 << 10  # the bytes in a unit of reading or writing a file
TRANSFER_KERNELS = ("read_blocks", "write_blocks", "prefetch_blocks", "read_rows")
TRANSFER_FAILED = 1 << 16  # in place of the number of a check


class PoolField(IntEnum):
    THREADS = 0
    STOP = 1
    TOP_PRIORITY = 2  # the address of the highest priority among the runs in progress
    BUSY = LINE  # a caller is using the workers
    EPOCH = 2 * LINE  # counts the launches that were shared
    LAUNCH = 2 * LINE + 1
    SCRATCH = 2 * LINE + 2
    SCRATCH_STRIDE = 2 * LINE + 3
    BACKWARDS = 2 * LINE + 4  # threads start from the far ends of their shares
    DONE = 3 * LINE
    FAILED = 3 * LINE + 1
    SLEEPERS = 4 * LINE
    MUTEX = 5 * LINE
    WAKE = 6 * LINE
    QUEUES = 7 * LINE  # a line for each thread: its tasks, as (end << 32 | next), then the pool's address


class TableField(IntEnum):
    """A segment for one set of sizes. Its words, each plus its base, are the launch records."""

    POOL = 0
    ARRAYS = 1  # how many NumPy arrays a run passes
    BASES = 2  # the address of a number for each word: a `Base`
    LENGTH = 3
    SCRATCH = 4  # where in the workspace that starts, in bytes
    SCRATCH_STRIDE = 5
    WORDS = 6


class Base(IntEnum):
    NOTHING = 0
    WORKSPACE = 1
    ARRAYS = 2  # and on, for each array


class Record(IntEnum):
    """One launch. A workspace starts with all the records, followed by the value of each base."""

    KERNEL = 0
    LENGTH = 1
    UNITS = 2
    GRAIN = 3
    FINISHED = 4  # the monotonic clock, in nanoseconds
    ARGUMENTS = 5


class Jump(IntEnum):
    """A record with no kernel. While it has turns left, it takes one: it moves some arguments, and jumps."""

    TURNS = Record.UNITS
    TARGET = Record.GRAIN  # the position of a record
    MOVES = Record.ARGUMENTS  # pairs: the position of an argument, and what to add to it
