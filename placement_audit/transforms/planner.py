"""Choose for each op whether to leave it, replace it, or run it on the CPU. This works on prices alone.

Each op is joined to the GPU by what the CPU would cost it, and to the CPU by its cheapest form on the GPU. Each tensor
joins the ops that handle it by the cost of one copy. The cheapest cut between the two devices is the fastest plan.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from placement_audit.graph.cost import Costs
from placement_audit.support.iterables import reachable

Choice = Literal["leave", "replace", "move"]
GPU, CPU = "<GPU>", "<CPU>"  # as an end of a link: something that is on that device, whatever is chosen

_Edge = tuple[tuple[Hashable, Hashable], float]  # its start and end, and its capacity

_TIE = 1.05  # the estimates cannot tell plans this close apart, so the one with no needless fallback is taken
_TICKS = 1e9  # in a second. Whole numbers keep the flow exact


class Rates(NamedTuple):
    """The two costs that are least certain, in seconds."""

    launch: float
    crossing: float


class Price(NamedTuple):
    launches: float = 0
    crossings: float = 0
    seconds: float = 0  # of all else

    def at(self, rates: Rates) -> float:
        return self.launches * rates.launch + self.crossings * rates.crossing + self.seconds

    def times(self, factor: float) -> Price:
        return Price(self.launches * factor, self.crossings * factor, self.seconds * factor)


def total(prices: Iterable[Price]) -> Price:
    return Price(*map(math.fsum, zip(*prices, strict=True)))


class Options(NamedTuple):
    """What an op would cost in each form. None where a form would crash, give wrong numbers, or defy the user."""

    on_gpu: Price | None
    on_cpu: Price | None
    replaced: Price | None = None

    @property
    def left(self) -> Price:
        return next(price for price in (self.on_gpu, self.on_cpu, Price()) if price is not None)

    def price(self, choice: Choice) -> Price:
        price = {"leave": self.left, "replace": self.replaced, "move": self.on_cpu}[choice]
        assert price is not None
        return price

    def device(self, choice: Choice) -> str:
        return CPU if choice == "move" or (choice == "leave" and self.on_gpu is None) else GPU


class Link(NamedTuple):
    """A tensor. It is copied once unless all the ops that make and read it are on one device."""

    ends: tuple[str, ...]
    price: Price


Choices = Mapping[str, Choice]  # for the ops that are not left


@dataclass(frozen=True)
class PricedGraph:
    ops: Mapping[str, Options]
    links: Sequence[Link]

    def price(self, choices: Choices) -> Price:
        def device(end: str) -> str:
            return end if end in (GPU, CPU) else self.ops[end].device(choices.get(end, "leave"))

        copies = (link.price for link in self.links if len(set(map(device, link.ends))) > 1)
        return total([*(options.price(choices.get(name, "leave")) for name, options in self.ops.items()), *copies])


@dataclass(frozen=True)
class Plan:
    choices: Choices
    before: Price
    after: Price


def rates_of(costs: Costs) -> Rates:
    return Rates(costs.gpu_launch, costs.crossing_latency)


def wins(new: Price, old: Price, rates: Rates) -> bool:
    """Whether `new` is the cheaper, also with either rate or both halved or doubled."""
    corners = (Rates(rates.launch * a, rates.crossing * b) for a, b in itertools.product((0.5, 2), repeat=2))
    return all(new.at(corner) < old.at(corner) for corner in corners)


def plan(graph: PricedGraph, rates: Rates, launches_saved: float = 0) -> Plan:
    """The cheapest plan that `wins` over the plain function, which had `launches_saved` more than `graph` has."""
    before = total([graph.price({}), Price(launches_saved)])
    cuts, same_cuts = itertools.tee(_cuts(graph, rates))
    best = _winning(graph, before, rates, cuts) or _plan_of(graph, before, _sure_parts(graph, rates, list(same_cuts)))
    replaceable = {name: options for name, options in graph.ops.items() if options.replaced is not None}
    if all(name in best.choices for name in replaceable):
        return best
    forced = {name: options._replace(on_cpu=None) for name, options in replaceable.items()}
    without_fallbacks = _winning(graph, before, rates, _cuts(PricedGraph({**graph.ops, **forced}, graph.links), rates))
    if without_fallbacks and without_fallbacks.after.at(rates) <= _TIE * best.after.at(rates):
        return without_fallbacks
    return best


def _plan_of(graph: PricedGraph, before: Price, choices: Choices) -> Plan:
    return Plan(choices, before, graph.price(choices))


def _cuts(graph: PricedGraph, rates: Rates) -> Iterator[Choices]:
    """The cheapest choices; then, as those may lose when copies are dear, the cheapest in that case."""
    yield _cheapest(graph, rates)
    yield _cheapest(graph, Rates(rates.launch / 2, rates.crossing * 2))


def _winning(graph: PricedGraph, before: Price, rates: Rates, cuts: Iterable[Choices]) -> Plan | None:
    plans = (_plan_of(graph, before, choices) for choices in cuts)
    return next((each for each in plans if not each.choices or wins(each.after, before, rates)), None)


def _sure_parts(graph: PricedGraph, rates: Rates, cuts: Sequence[Choices]) -> Choices:
    """The departures that each win on their own."""
    choices: dict[str, Choice] = {}
    for region in _regions(graph, {name for cut in cuts for name in cut}):
        before = region.price({})
        priced = [(region.price(cut), cut) for cut in cuts]
        if winners := [(price.at(rates), cut) for price, cut in priced if wins(price, before, rates)]:
            best = min(winners, key=lambda winner: winner[0])[1]
            choices.update({name: best[name] for name in region.ops if name in best})
    return choices


def _regions(graph: PricedGraph, changed: set[str]) -> Iterator[PricedGraph]:
    """The changed ops, in groups that share no tensor and so can be judged apart."""

    def kept(end: str) -> str:
        return end if end in changed or end in (GPU, CPU) else graph.ops[end].device("leave")

    links = [Link(tuple(map(kept, ends)), price) for ends, price in graph.links if not changed.isdisjoint(ends)]
    links_of: dict[str, list[int]] = defaultdict(list)
    for number, link in enumerate(links):
        for name in changed.intersection(link.ends):
            links_of[name].append(number)
    unvisited, seen = dict(enumerate(links)), set[str]()

    def neighbours(name: str) -> list[str]:
        crossed = [unvisited.pop(number) for number in links_of[name] if number in unvisited]
        return [end for link in crossed for end in link.ends if end in changed]

    for start in (name for name in sorted(changed) if name not in seen):
        members = list(reachable([start], neighbours))
        seen.update(members)
        shared = sorted({number for name in members for number in links_of[name]})
        yield PricedGraph({name: graph.ops[name] for name in members}, [links[number] for number in shared])


def _cheapest(graph: PricedGraph, rates: Rates) -> Choices:
    preference: dict[str, float] = {}  # for the GPU, in ticks
    for name, options in graph.ops.items():
        on_gpu = options.replaced if options.on_gpu is None else options.on_gpu
        if on_gpu is None or options.on_cpu is None:
            preference[name] = -math.inf if on_gpu is None else math.inf
        else:  # a tie leaves the op where it is
            tie = -1 if options.on_gpu is None else 1
            preference[name] = round((options.on_cpu.at(rates) - on_gpu.at(rates)) * _TICKS) + tie
    network = _Network(preference, [(link.ends, round(link.price.at(rates) * _TICKS)) for link in graph.links])
    on_cpu = network.on_cpu()
    return {
        name: "move" if name in on_cpu else "replace"
        for name, options in graph.ops.items()
        if (name in on_cpu) != (options.on_gpu is None)
    }


class _Network:
    """Most ops prefer one device by more than all their copies could cost. They are settled first, in linear time."""

    def __init__(self, preference: dict[str, float], links: Sequence[tuple[tuple[str, ...], int]]) -> None:
        self._preference = preference
        self._settled = {GPU: GPU, CPU: CPU}
        self._links = [(set(ends), cost) for ends, cost in links]
        self._links_of: dict[str, list[tuple[set[str], int]]] = defaultdict(list)
        for link in self._links:
            for end in link[0]:
                self._links_of[end].append(link)

    def on_cpu(self) -> set[str]:
        pending = list(self._preference)
        while pending:
            name = pending.pop()
            if name not in self._settled and (device := self._certain_device(name)):
                self._settled[name] = device
                for ends, _ in self._links_of[name]:
                    ends.remove(name)
                    if device not in ends or len(ends) == 2:
                        pending += ends
                    ends.add(device)
        return {name for name, device in self._settled.items() if device == CPU} | self._cut()

    def _certain_device(self, name: str) -> str | None:
        for device, gain in ((GPU, self._preference[name]), (CPU, -self._preference[name])):
            for ends, cost in self._links_of[name]:
                if device not in ends:
                    gain -= cost  # at worst, its going there makes this copy
                elif len(ends) == 2:
                    gain += cost  # and it is sure to save this one
            if gain > 0:
                return device
        return None

    def _cut(self) -> set[str]:
        free = {name: preference for name, preference in self._preference.items() if name not in self._settled}
        edges: list[_Edge] = [((GPU, name) if gain > 0 else (name, CPU), abs(gain)) for name, gain in free.items()]
        edges += [edge for number, (ends, cost) in enumerate(self._links) for edge in _edges(number, ends, cost)]
        return free.keys() & _Flow(edges).cpu_side()


class _Flow:
    """The most that can flow from the GPU to the CPU, by push-relabel.

    networkx takes longer to import, and to build its graph, than a small step takes to plan.
    """

    def __init__(self, edges: Iterable[_Edge]) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)  # by an edge's start, then its end
        self._excess: dict[Hashable, float] = defaultdict(int)
        for (start, end), capacity in edges:
            if start == GPU:
                self._excess[end] += capacity
            elif end != GPU and start != CPU:
                self._room[start][end] = self._room[start].get(end, 0) + capacity
                self._room[end].setdefault(start, 0)

    def cpu_side(self) -> set[Hashable]:
        """One side of the cheapest cut: what can still send to the CPU once no more flows."""
        while True:
            heights = self._distances()
            active = deque(node for node in reversed(heights) if self._excess[node] and node != CPU)
            if not active:
                return set(heights)
            for _ in range(len(heights)):  # by then the heights have drifted from the distances
                if active:
                    active += self._discharge(active.popleft(), heights)

    def _distances(self) -> dict[Hashable, int]:
        """To the CPU, along edges that have room. The nearest come first."""
        distances: dict[Hashable, int] = {CPU: 0}
        found = list(distances)
        for node in found:  # the list grows as it is read
            for other in self._room[node]:
                if other not in distances and self._room[other][node]:
                    distances[other] = distances[node] + 1
                    found.append(other)
        return distances

    def _discharge(self, node: Hashable, heights: dict[Hashable, int]) -> Iterator[Hashable]:
        """Push the node's excess downhill, and raise it if some is left. Yields the nodes that now need a turn."""
        exits, excess, uphill = self._room[node], self._excess, []
        for other in [other for other, room in exits.items() if room and other in heights]:
            if heights[other] >= heights[node]:
                uphill.append(heights[other])
            elif amount := min(exits[other], excess[node]):
                if not excess[other] and other != CPU:
                    yield other
                exits[other] -= amount
                self._room[other][node] += amount
                excess[other] += amount
                excess[node] -= amount
        if excess[node] and uphill:
            heights[node] = min(uphill) + 1
            yield node


def _edges(number: int, ends: set[str], cost: int) -> Iterator[_Edge]:
    """Edges whose cut costs `cost` just when the ends are not all on one side."""
    free = sorted(ends - {GPU, CPU})
    if not free or len(ends) == 1 or len(ends) - len(free) == 2:
        return
    if len(ends) == len(free) == 2:
        yield from (((free[0], free[1]), cost), ((free[1], free[0]), cost))
        return
    some_on_gpu = GPU if GPU in ends else free[0] if len(free) == 1 else (number, GPU)
    some_on_cpu = CPU if CPU in ends else free[0] if len(free) == 1 else (number, CPU)
    yield (some_on_gpu, some_on_cpu), cost
    for name in free if len(free) > 1 else ():
        if GPU not in ends:
            yield (name, some_on_gpu), cost
        if CPU not in ends:
            yield (some_on_cpu, name), cost
