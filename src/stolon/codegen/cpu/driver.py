"""The native code that runs launches, and the thread pool under it.

Each thread starts with a contiguous share of a launch's tasks, and then steals from the far ends of
the others' shares. A launch is over when its tasks are, so a thread that has lost its core holds up
nobody unless it has begun one.
"""

from contextlib import AbstractContextManager
from functools import cache

from stolon.backends.cpu.abi import (
    CLOCK,
    FIRST_RECORD,
    HALTED,
    LINE,
    OPERANDS,
    Base,
    Opcode,
    PoolField,
    Record,
    TableField,
    When,
)
from stolon.backends.cpu.target import Target
from stolon.codegen.builder.llvm import CpuPointer, LlvmDefinition, LlvmFunction
from stolon.codegen.builder.values import Index, Reg, Variable, larger, select, smaller
from stolon.codegen.cpu import machine, system_calls
from stolon.codegen.cpu.transfers import transfer_kernels
from stolon.core.dtypes import BOOL, I32, I64

SLICE_NS = 20_000_000  # Python handles signals and timeouts at least this often
SPIN_NS = 1_000_000  # an idle worker sleeps after this long
SPINS_BEFORE_YIELD = 256
OPERATIONS_PER_POLL = 1024
MOST_TASKS = 1 << 16
BACKWARD_PIECES = 8  # few, since kernels prefetch forwards

# CPython's and NumPy's stable layouts: the items of a tuple, and the data pointer of an array.
_TUPLE_ITEMS = tuple.__basicsize__ // 8
_ARRAY_DATA = object.__basicsize__ // 8


@cache
def driver_code(target: Target) -> bytes:
    threads = _run(target), _share(target), _drain(target), _work(target)
    return machine.object_code([*threads, *transfer_kernels(target)], target)


def _run(target: Target) -> LlvmDefinition:
    """`run(table, workspace, arrays, position, priority)` runs the records from `position` on.

    It returns 0 at the end, the position to resume from once its time is up or something more urgent
    runs, or the complement of `check << 32 | position` if a launch failed or the table halted.
    """
    f = LlvmFunction(target, 5)
    table, workspace, arrays = (CpuPointer.at(address, I64) for address in f.parameters[:3])
    length, position = table[TableField.LENGTH], f.variable(f.parameters[3])
    # A run starts by copying the table into its workspace, and adding each word's base address. The arrays'
    # addresses are read from the tuple of NumPy objects itself, since asking for them in Python is slow.
    with f.when(position.get() <= 0):
        bases = workspace + length
        bases[Base.NOTHING] = 0
        bases[Base.WORKSPACE] = workspace.address
        with f.loop(0, table[TableField.ARRAYS]) as i:
            array = CpuPointer.at(arrays[_TUPLE_ITEMS + i], I64)
            bases[Base.ARRAYS + i] = array[_ARRAY_DATA]
        choices = CpuPointer.at(table[TableField.BASES], I32)
        with f.loop(0, length) as i:
            workspace[i] = table[TableField.WORDS + i] + bases[choices[i].to(I64)]
        workspace[CLOCK] = system_calls.now(f)
        f.return_if(position.get() < 0, 0)
        position.set(FIRST_RECORD)

    pool = CpuPointer.at(table[TableField.POOL], I64)
    scratch = workspace.address + table[TableField.SCRATCH]
    deadline, backwards, operations = system_calls.now(f) + SLICE_NS, f.variable(0), f.variable(0)
    with f.repeat() as leave_if:
        record = workspace + (here := position.get())
        leave_if(record[Record.KERNEL].equals(int(Opcode.END)))
        is_launch, now = record[Record.KERNEL] > int(max(Opcode)), f.variable(0)
        with f.when(is_launch):
            failed = _launch_all(pool, record, scratch, table[TableField.SCRATCH_STRIDE], backwards.get())
            f.return_if(failed > 0, ~(failed << 32 | here))
            now.set(system_calls.now(f))
            record[Record.NANOSECONDS] += now.get() - workspace[CLOCK]
            record[Record.TIMES] += 1
            workspace[CLOCK] = now.get()
            position.set(here + record[Record.LENGTH])
        with f.when(~is_launch):
            position.set(_operate(workspace, here, backwards))
            operations.set((operations.get() + 1) % OPERATIONS_PER_POLL)
            with f.when(operations.get().equals(0)):  # a loop need not launch anything
                now.set(system_calls.now(f))
        with f.when((now.get() > 0) & ~workspace[position.get()].equals(int(Opcode.END))):
            urgency = CpuPointer.at(pool[PoolField.TOP_PRIORITY], I64).load_atomic()
            f.return_if((now.get() > deadline) | (urgency > f.parameters[4]), position.get())
    return f.finish("run")


def _launch_all(pool: CpuPointer, record: CpuPointer, scratch: Reg, stride: Reg, backwards: Reg) -> Reg:
    """Returns the check that failed, or 0."""
    f, units = pool.function, record[Record.UNITS]
    failed, shared = f.variable(0), f.variable(0)
    with f.when((units > record[Record.GRAIN]) & (pool[PoolField.THREADS] > 1)):
        # If another caller has the workers, this one goes on alone.
        with f.when((pool + PoolField.BUSY).exchange_if(0, 1)):
            pool[PoolField.SCRATCH], pool[PoolField.SCRATCH_STRIDE] = scratch, stride
            pool[PoolField.BACKWARDS] = backwards
            failed.set(f.call("share", [pool.address, record.address]))
            (pool + PoolField.BUSY).release(0)
            shared.set(1)
    with f.when(shared.get().equals(0) & (units > 0)):
        piece = select(backwards > 0, larger(record[Record.GRAIN], units // BACKWARD_PIECES), units)
        with f.loop(0, units, piece) as done, f.when(failed.get().equals(0)):
            failed.set(_launch(record, larger(units - done - piece, 0), units - done, scratch))
    return failed.get()


def _operate(words: CpuPointer, position: Reg, backwards: Variable) -> Reg:
    """Does one operation on this run's own copy of the table. Returns the next position."""
    f = words.function
    opcode, target, first, second, third = (words[position + i] for i in range(2 + OPERANDS))
    a, b, following = words[first], words[second], f.variable(position + 2 + OPERANDS)

    def case(wanted: Opcode) -> AbstractContextManager[None]:
        return f.when(opcode.equals(int(wanted)))

    with case(Opcode.MULTIPLY_ADD):
        words[target] = a * b + words[third]
    with case(Opcode.DIVIDE):
        quotient = a / select(b.equals(0), 1, b)
        is_rounded_up = ~(quotient * b).equals(a) & ((a ^ b) < 0)
        words[target] = select(b.equals(0), 0, quotient - is_rounded_up.to(I64))
    with case(Opcode.MINIMUM):
        words[target] = smaller(a, b)
    with case(Opcode.MAXIMUM):
        words[target] = larger(a, b)
    with case(Opcode.LOAD):
        for dtype in (I64, I32, BOOL):
            with f.when(third.equals(dtype.itemsize)):
                words[target] = CpuPointer.at(a, dtype).load().to(I64)
    with case(Opcode.STORE):
        CpuPointer.at(a, I64).store(b)
    with case(Opcode.JUMP):
        way = select(a < b, int(When.LESS), select(a > b, int(When.GREATER), int(When.EQUAL)))
        with f.when((way & third) > 0):
            following.set(target)
    with case(Opcode.HALT):
        f.return_if((a < b) | (a > words[third]), ~(position | HALTED << 32))
    with case(Opcode.REVERSE):
        backwards.set(a & 1)
    return following.get()


def _share(target: Target) -> LlvmDefinition:
    """`share(pool, record)` runs one launch on all threads, and returns the check that failed, or 0."""
    f = LlvmFunction(target, 2)
    pool, record = (CpuPointer.at(address, I64) for address in f.parameters)
    threads, units = pool[PoolField.THREADS], record[Record.UNITS]
    grain = larger(record[Record.GRAIN], units // MOST_TASKS)
    tasks = (units + grain - 1) // grain
    record[Record.GRAIN] = grain
    pool[PoolField.LAUNCH] = record.address
    pool[PoolField.DONE] = 0
    pool[PoolField.FAILED] = 0
    with f.loop(0, threads) as thread:
        first, end = ((tasks * share + threads - 1) // threads for share in (thread, thread + 1))
        _queue(pool, thread).release(end << 32 | first)
    (pool + PoolField.EPOCH).add_atomic(1)
    with f.when((pool + PoolField.SLEEPERS).load_atomic() > 0):
        system_calls.call(f, "lock", (pool + PoolField.MUTEX).address)
        system_calls.call(f, "unlock", (pool + PoolField.MUTEX).address)
        system_calls.call(f, "wake_all", (pool + PoolField.WAKE).address)
    f.call("drain", [pool.address, 0])
    spins = f.variable(0)
    with f.repeat() as leave_if:
        leave_if((pool + PoolField.DONE).load_atomic().equals(tasks))
        spins.set(_relax(f, spins.get()))
    failed = (pool + PoolField.FAILED).load_atomic()
    f.return_if(failed > 0, failed)
    return f.finish("share")


def _drain(target: Target) -> LlvmDefinition:
    """`drain(pool, thread)` runs tasks until none is left to take."""
    f = LlvmFunction(target, 2)
    pool, me = CpuPointer.at(f.parameters[0], I64), f.parameters[1]
    threads, done = pool[PoolField.THREADS], f.variable(0)
    with f.loop(me, me + threads) as turn, f.repeat() as leave_if:
        queue = _queue(pool, select(turn < threads, turn, turn - threads))
        from_front = turn.equals(me).to(I64).equals(1 - (pool + PoolField.BACKWARDS).load_atomic())
        span = queue.load_atomic()
        first, end = span & 0xFFFFFFFF, span >> 32
        leave_if(first >= end)
        with f.when(queue.exchange_if(span, select(from_front, span + 1, span - (1 << 32)))):
            # Only now is it safe to read the launch: it cannot end before this task has.
            record = CpuPointer.at(pool[PoolField.LAUNCH], I64)
            grain = record[Record.GRAIN]
            start = select(from_front, first, end - 1) * grain
            scratch = pool[PoolField.SCRATCH] + me * pool[PoolField.SCRATCH_STRIDE]
            failed = _launch(record, start, smaller(start + grain, record[Record.UNITS]), scratch)
            with f.when(failed > 0):
                (pool + PoolField.FAILED).release(failed)
            done.set(done.get() + 1)
    with f.when(done.get() > 0):
        (pool + PoolField.DONE).add_atomic(done.get())
    return f.finish("drain")


def _work(target: Target) -> LlvmDefinition:
    """`work(queue)` is a worker thread's whole life."""
    f = LlvmFunction(target, 1)
    pool = CpuPointer.at(CpuPointer.at(f.parameters[0], I64)[1], I64)
    me = (f.parameters[0] - _queue(pool, 0).address) // (LINE * 8)
    epoch, mutex = pool + PoolField.EPOCH, (pool + PoolField.MUTEX).address
    with f.repeat() as stop_if:
        seen = epoch.load_atomic()
        stop_if((pool + PoolField.STOP).load_atomic() > 0)
        f.call("drain", [pool.address, me])
        spins, bedtime = f.variable(0), system_calls.now(f) + SPIN_NS
        with f.repeat() as wake_if:
            wake_if(~epoch.load_atomic().equals(seen))
            spins.set(_relax(f, spins.get()))
            with f.when(spins.get().equals(0)), f.when(system_calls.now(f) > bedtime):
                system_calls.call(f, "lock", mutex)
                (pool + PoolField.SLEEPERS).add_atomic(1)
                with f.when(epoch.load_atomic().equals(seen)):
                    system_calls.sleep(f, (pool + PoolField.WAKE).address, mutex)
                (pool + PoolField.SLEEPERS).add_atomic(-1)
                system_calls.call(f, "unlock", mutex)
    return f.finish("work")


def _queue(pool: CpuPointer, thread: Index) -> CpuPointer:
    return pool + PoolField.QUEUES + thread * LINE


def _launch(record: CpuPointer, first: Index, last: Reg, scratch: Reg) -> Reg:
    f = record.function
    kernel = CpuPointer.at(record[Record.KERNEL], I64).name
    arguments = (record + Record.ARGUMENTS).address
    return f.emit(f"call i64 {kernel}({arguments}, {f.index(first)}, {last}, {scratch})")


def _relax(f: LlvmFunction, spins: Reg) -> Reg:
    """One turn of a busy wait. Now and then it offers the core to other threads, and returns 0."""
    if f.target.is_x86:
        f.call_void("llvm.x86.sse2.pause", [])
    else:
        f.call_void("llvm.aarch64.hint", ["i32 1"])
    spins = (spins + 1) % SPINS_BEFORE_YIELD
    with f.when(spins.equals(0)):
        system_calls.call(f, "yield_core")
    return spins
