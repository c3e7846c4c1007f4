"""Looks for an order of a segment's tasks in which fewer bytes are alive at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from heapq import heappop, heappush

from stolon.memory.planner import Timeline
from stolon.program.sharing import share_in_place
from stolon.runtime.offload.planning.launch_schedule import LaunchSchedule


def lighter_order(schedule: LaunchSchedule, bindings: Mapping[str, int]) -> LaunchSchedule:
    """The best of a few cheap orders, which is `schedule` itself unless another has a lower peak."""
    sizes = schedule.sizes(bindings)
    orders = dict.fromkeys(map(tuple, _Graph(schedule, sizes).orders()))
    orders.pop(tuple(range(len(schedule.tasks))), None)
    reordered = replace(schedule, reordered=True)
    others = (reordered.with_tasks(schedule.tasks[task] for task in order) for order in orders)
    return min([schedule, *others], key=lambda candidate: _peak(candidate, sizes))


def _peak(schedule: LaunchSchedule, sizes: Mapping[int, int]) -> int:
    buffers = share_in_place(schedule.segment(), schedule.slots).buffers
    return Timeline([(life.first, life.last) for life in buffers]).peak([sizes[b.slot] for b in buffers])


class _Graph:
    """Tasks go by their positions on the schedule."""

    def __init__(self, schedule: LaunchSchedule, sizes: Mapping[int, int]) -> None:
        self.tasks, self.sizes = range(len(schedule.tasks)), sizes
        self.before = _prerequisites(schedule)
        self.after: list[list[int]] = [[] for _ in self.tasks]
        self.holds = [
            [slot for slot in task.slots if slot in schedule.temporaries] for task in schedule.tasks
        ]
        self.users: dict[int, list[int]] = {}
        self.allocates = [0] * len(self.tasks)
        for task in self.tasks:
            for earlier in self.before[task]:
                self.after[earlier].append(task)
            for slot in self.holds[task]:
                self.allocates[task] += 0 if slot in self.users else sizes[slot]
                self.users.setdefault(slot, []).append(task)

    def orders(self) -> Iterator[list[int]]:
        yield self._greedy(lambda _, growth: growth)
        yield self._freeing_early(self.tasks)
        needs = self._needs()
        for key in (lambda task: task, lambda task: self.allocates[task] - needs[task]):
            yield (lazy := self._depth_first(key))
            yield self._freeing_early(lazy)

    def _freeing_early(self, order: Sequence[int]) -> list[int]:
        """`order`, except that a task which frees as much as it takes runs as soon as it can."""
        ranks = {task: rank for rank, task in enumerate(order)}
        return self._greedy(lambda task, growth: ranks[task] + (len(ranks) if growth > 0 else 0))

    def _greedy(self, cost: Callable[[int, int], int]) -> list[int]:
        """Always the ready task of least `cost(task, growth)`, which must not rise as the growth falls."""
        unfinished = {slot: set(users) for slot, users in self.users.items()}
        growth = [
            self.allocates[task] - sum(self.sizes[slot] for slot in held if len(unfinished[slot]) == 1)
            for task, held in enumerate(self.holds)
        ]
        waits = [len(earlier) for earlier in self.before]
        ready = sorted((cost(task, growth[task]), task) for task in self.tasks if not waits[task])
        done: dict[int, None] = {}
        while ready:
            _, task = heappop(ready)
            if task in done:  # it was queued again when it became cheaper
                continue
            done[task] = None
            changed = [*self.after[task]]
            for later in changed:
                waits[later] -= 1
            for slot in self.holds[task]:
                unfinished[slot].remove(task)
                if len(unfinished[slot]) == 1:
                    (last,) = unfinished[slot]
                    growth[last] -= self.sizes[slot]
                    changed.append(last)
            for other in changed:
                if not waits[other]:
                    heappush(ready, (cost(other, growth[other]), other))
        return list(done)

    def _depth_first(self, key: Callable[[int], int]) -> list[int]:
        """Nothing runs until it is needed. What a task needs runs in the order of `key`."""
        order, seen = [], set()
        stack = [(task, False) for task in reversed(self.tasks) if not self.after[task]]
        while stack:
            task, is_ready = stack.pop()
            if is_ready:
                order.append(task)
            elif task not in seen:
                seen.add(task)
                stack.append((task, True))
                stack += [(earlier, False) for earlier in sorted(self.before[task], key=key)[::-1]]
        return order

    def _needs(self) -> list[int]:
        """The peak of computing each task from nothing, were the graph a tree: hungriest branch first."""
        needs: list[int] = []
        for task in self.tasks:
            held = peak = 0
            for earlier in sorted(self.before[task], key=lambda other: self.allocates[other] - needs[other]):
                held, peak = held + self.allocates[earlier], max(peak, held + needs[earlier])
            needs.append(max(peak, held + self.allocates[task]))
        return needs


def _prerequisites(schedule: LaunchSchedule) -> list[list[int]]:
    """A slot's writers keep their order, and its readers stay between the same two of them."""
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    prerequisites = []
    for position, task in enumerate(schedule.tasks):
        earlier = {writer[slot] for slot in task.slots if slot in writer}
        for slot in task.slots:
            if slot in task.writes or slot == schedule.swap_file:  # no slot shows what a transfer does to it
                earlier.update(readers.pop(slot, ()))
                writer[slot] = position
            else:
                readers.setdefault(slot, []).append(position)
        prerequisites.append(sorted(earlier))
    return prerequisites
