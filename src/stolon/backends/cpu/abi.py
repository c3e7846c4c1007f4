"""The memory that Python shares with the native driver, as offsets in 64-bit words."""

from enum import IntEnum, IntFlag

from stolon.core.dims import symbol

THREADS = symbol("threads")  # it may decide how a launch is cut into units, but no result or size in memory
LINE = 16  # words that different threads write lie this far apart: neighbouring cache lines travel in pairs
TRANSFER_BLOCK = 128 << 10  # the bytes in a unit of reading or writing a file, or of a copy
PANEL_CHUNK = 16 << 10  # bytes through which a panel passes to give up one row
TRANSFER_KERNELS = ("read_blocks", "write_blocks", "prefetch_blocks", "read_rows", "copy_blocks")
TRANSFER_FAILED = 1 << 16  # in place of the number of a check
HALTED = TRANSFER_FAILED + 1
CLOCK, FIRST_RECORD = 0, 1  # a table's first word has the time at which the last launch ended
OPERANDS = 3  # of an operation, after its opcode and its target
ONLY_START = -1  # in place of a position: the table is copied into the workspace, and nothing runs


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
    """One launch. A workspace starts with the table's words, followed by the value of each base."""

    KERNEL = 0
    LENGTH = 1
    UNITS = 2
    GRAIN = 3
    NANOSECONDS = 4  # that it has taken in all
    TIMES = 5  # that it has run
    ARGUMENTS = 6


class Opcode(IntEnum):
    """A record that has one of these for its kernel is an operation. A target and a, b and c follow.

    All four are the positions of words, but for the c of a load or a jump.
    """

    END = 0
    MULTIPLY_ADD = 1  # target = a * b + c
    DIVIDE = 2  # rounds down, and gives 0 if b is 0
    MINIMUM = 3
    MAXIMUM = 4
    LOAD = 5  # the integer of c bytes at the address a
    STORE = 6  # b, at the address a
    JUMP = 7  # if a compares with b in one of the ways that c has, as `When`
    HALT = 8  # unless b <= a <= c
    REVERSE = 9


class When(IntFlag):
    LESS = 1
    EQUAL = 2
    GREATER = 4
