"""Launch schedules made by hand, and a machine that runs them on symbols."""

import random

from stolon.core.dims import evaluate, symbol
from stolon.core.dtypes import F32, U8
from stolon.ir.origin import Origin
from stolon.program.program import TRANSFER, Address, Launch, Repeat, Segment, Slot
from stolon.runtime.offload.planning.launch_schedule import LaunchSchedule

BATCH = symbol("batch")
ORIGIN = Origin("", "")


class Sketch:
    def __init__(self):
        self.slots, self.launches, self.repeats, self.reads, self.creates = [], [], [], [], []

    def slot(self, size):
        self.slots.append(Slot(F32, size))
        return len(self.slots) - 1

    def given(self, size):
        self.reads.append(self.slot(size))
        return self.reads[-1]

    def result(self, size):
        self.creates.append(self.slot(size))
        return self.creates[-1]

    def launch(self, reads, writes, flops=0):
        name, arguments = f"k{len(self.launches)}", tuple(map(Address, (*reads, *writes)))
        self.launches.append(
            Launch(name, "test", 1, 1, arguments, Origin(name, ""), flops, (), tuple(writes))
        )

    def make(self, size, *reads, flops=0):
        self.launch(reads, [slot := self.slot(size)], flops)
        return slot

    def like(self, x, *others):
        return self.make(self.slots[x].size, x, *others)

    def product(self, x, size, depth, weights):
        """The result, and a function from its gradient to that of `x`, which updates the weights in place."""
        w, flops = self.given(weights), 2 * size * depth

        def backward(dy, *addends):
            dw = self.make(weights, x, dy, flops=flops)
            dx = self.make(self.slots[x].size, dy, w, *addends, flops=flops)
            self.launch([dw], [w])
            return dx

        return self.make(size, x, w, flops=flops), backward

    def train(self, x, layers):
        backwards = []
        for layer in layers:
            x, backward = layer(x)
            backwards.append(backward)
        gradient = self.like(x)
        for backward in reversed(backwards):
            gradient = backward(gradient)
        self.launch([gradient], [self.result(1)])
        return self.schedule()

    def schedule(self):
        parts = self.launches, (), (), self.reads, self.creates, self.repeats
        return LaunchSchedule.of(Segment(*map(tuple, parts)), self.slots)


def transformer(layers, length=256, width=384, heads=12):
    s = Sketch()
    stream, square = BATCH * length * width, BATCH * heads * length * length
    mixing = 2 * stream * length

    def layer(x):
        (q, back_q), (k, back_k), (v, back_v) = (s.product(x, stream, width, width**2) for _ in range(3))
        weights = s.like(s.make(square, q, k, flops=mixing))
        projected, back_projection = s.product(
            s.make(stream, weights, v, flops=mixing), stream, width, width**2
        )
        attended = s.like(projected, x)
        hidden, back_up = s.product(normed := s.like(attended), 4 * stream, width, 4 * width**2)
        down, back_down = s.product(s.like(hidden), stream, 4 * width, 4 * width**2)
        total = s.like(down, normed)

        def backward(dy):
            d_total = s.like(dy, total)
            d_attended = s.like(back_up(s.like(back_down(d_total), hidden), d_total), attended)
            d_context = back_projection(d_attended)
            dv = s.make(stream, weights, d_context, flops=mixing)
            d_scores = s.like(s.make(square, d_context, v, flops=mixing), weights)
            dq, dk = (s.make(stream, d_scores, other, flops=mixing) for other in (k, q))
            return back_q(dq, back_k(dk, back_v(dv, d_attended)))

        return s.like(total), backward

    return s.train(s.make(stream, s.given(BATCH * length)), [layer] * layers)


def resnet(blocks=(3, 4, 6, 3)):
    s = Sketch()

    def convolution(x, pixels, depth, channels, *skip):
        y, back = s.product(x, BATCH * pixels * channels, depth, depth * channels)
        active = s.like(y, *skip)
        return active, lambda dy, *addends: back(s.like(dy, active, y), *addends)

    def bottleneck(pixels, width):
        def layer(x):
            a, back_a = convolution(x, pixels, 4 * width, width)
            b, back_b = convolution(a, pixels, 9 * width, width)
            c, back_c = convolution(b, pixels, width, 4 * width, x)
            return c, lambda dy: back_a(back_b(back_c(dy)), dy)

        return layer

    layers = [bottleneck(56**2 >> 2 * i, 64 << i) for i, count in enumerate(blocks) for _ in range(count)]
    return s.train(s.make(BATCH * 56**2 * 64, s.given(BATCH * 3 * 224**2)), layers)


def chain(length):
    """Elementwise steps, each of whose results the backward pass needs."""
    s = Sketch()

    def layer(x):
        y = s.like(x)
        return y, lambda dy: s.like(dy, y)

    return s.train(s.given(BATCH * 4096), [layer] * length)


def random_schedule(seed):
    """With several results to a task, several writers to a slot, repeats, and inputs that are overwritten."""
    rng, s = random.Random(seed), Sketch()
    lasting = [s.given(BATCH * 100) for _ in range(3)]
    made = []

    def launch():
        pool = made[-4:] if rng.random() < 0.5 else made
        reads = rng.sample(pool, min(len(pool), rng.randint(0, 3))) + rng.sample(lasting, rng.randint(0, 1))
        writes = []
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            kind = rng.random()
            if kind < 0.04:
                writes.append(rng.choice(lasting))
            elif kind < 0.08:
                lasting.append(s.result(BATCH))
                writes.append(lasting[-1])
            elif kind < 0.25 and pool:
                writes.append(rng.choice(pool))
            else:
                made.append(
                    s.slot(rng.choice([BATCH, BATCH * BATCH, BATCH // 8, 7]) * rng.choice([1, 900, 5000]))
                )
                writes.append(made[-1])
        s.launch(reads, dict.fromkeys(writes), flops=rng.choice([0, 0, BATCH * 10**7]))

    for _ in range(rng.randint(1, 60)):
        first = len(s.launches)
        launch()
        if rng.random() < 0.1:
            launch()
            s.repeats.append(Repeat(first, first + 1, BATCH // 2))
    s.launch(rng.sample(made, min(len(made), 3)), [s.result(1)])
    return s.schedule()


def simulate(schedule, bindings):
    """What each kernel saw, and the last contents of the slots that outlive the schedule.

    A write is a hash of all the launch's slots, its own among them, since it may leave part of that alone.
    """
    sizes = schedule.sizes(bindings)
    memory = {slot: ("given", slot) for slot in schedule.original.reads}
    file, seen = {}, set()
    for task in schedule.tasks:
        for launch in task.launches * (1 if task.times is None else 2):
            if launch.family != TRANSFER:
                state = hash((launch.kernel, *((memory.get(slot), sizes[slot]) for slot in launch.slots)))
                memory.update({slot: (state, index) for index, slot in enumerate(launch.writes)})
                seen.add(state)
                continue
            descriptor, offset, size, *address = launch.arguments
            assert descriptor == Address(schedule.swap_file)
            assert all(sizes[x.slot] == evaluate(size, bindings) for x in address)
            if launch.kernel == "write_blocks":
                assert (offset, size) not in file
                file[offset, size] = memory[address[0].slot]
            else:
                memory.update(dict.fromkeys(launch.writes, file[offset, size]))
    end = 0
    for offset, size in sorted(
        (evaluate(offset, bindings), evaluate(size, bindings)) for offset, size in file
    ):
        assert offset >= end
        end = offset + size
    assert end <= evaluate(schedule.swap_bytes, bindings)
    return seen, [memory[slot] for slot in (*schedule.original.reads, *schedule.original.creates)]


def launch(name, reads, writes, in_place=()):
    arguments = tuple(map(Address, dict.fromkeys((*reads, *writes))))
    return Launch(str(name), "pointwise", 1, 1, arguments, ORIGIN, 0, (), tuple(writes), in_place=in_place)


def schedule_of(launches, sizes, repeats=()):
    """The first slot is the input, and the last the output."""
    segment = Segment(tuple(launches), (0,), (), (0,), (len(sizes) - 1,), tuple(repeats))
    return LaunchSchedule.of(segment, [Slot(U8, size) for size in sizes])
