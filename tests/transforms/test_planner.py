"""The planner's choices, on prices alone."""

import itertools
import random

import networkx
import pytest

from placement_audit.transforms import planner
from placement_audit.transforms.planner import CPU, GPU, Link, Options, Price, PricedGraph, Rates, plan, wins

RATES = Rates(launch=60e-6, crossing=190e-6)
TINY = Options(Price(launches=1), Price(seconds=2e-6))
HEAVY = Options(Price(1, 0, 1e-3), Price(seconds=20e-3))
COPY = Price(crossings=1)


def chain(*ops):
    """Ops in a row, between two that are held on the GPU."""
    names = [str(number) for number in range(len(ops))]
    links = [Link(pair, COPY) for pair in itertools.pairwise([GPU, *names, GPU])]
    return PricedGraph(dict(zip(names, ops, strict=True)), links)


def lacking(launches=None, on_cpu=5e-6):
    return Options(None, Price(seconds=on_cpu), launches and Price(launches))


def random_graph(seed):
    draw = random.Random(seed)

    def options():
        on_gpu, on_cpu = Price(draw.randint(0, 9)), Price(seconds=draw.uniform(0, 600e-6))
        return draw.choice(
            [Options(on_gpu, on_cpu)] * 4 + [Options(on_gpu, None), lacking(), lacking(draw.randint(1, 9))]
        )

    ops = {str(number): options() for number in range(draw.randint(1, 8))}
    ends = [*ops, GPU, CPU]
    links = [
        Link(tuple(draw.sample(ends, draw.randint(2, min(4, len(ends))))), COPY) for _ in range(draw.randint(0, 12))
    ]
    return PricedGraph(ops, links)


def every_plan(graph):
    def allowed(options):
        if options.on_gpu is None:
            return ["leave"] + ["replace"] * (options.replaced is not None)
        return ["leave"] + ["move"] * (options.on_cpu is not None)

    for choices in itertools.product(*map(allowed, graph.ops.values())):
        yield dict(zip(graph.ops, choices, strict=True))


def test_the_cut_is_the_cheapest_of_all_plans():
    for graph in map(random_graph, range(300)):
        best = min(graph.price(choices).at(RATES) for choices in every_plan(graph))
        assert graph.price(planner._cheapest(graph, RATES)).at(RATES) == pytest.approx(best, abs=2e-8)


def test_the_cut_of_a_large_network_is_as_cheap_as_networkxs():
    for seed in range(30):
        draw, nodes = random.Random(seed), [GPU, CPU, *range(60)]
        edges = {tuple(draw.sample(nodes, 2)): draw.randint(1, 50) for _ in range(300)}
        edges |= {draw.choice([(GPU, node), (node, CPU)]): draw.randint(1, 50) for node in nodes[2:]}
        network = networkx.DiGraph([(*edge, {"capacity": capacity}) for edge, capacity in edges.items()])
        side = planner._Flow(edges.items()).cpu_side()
        cut = sum(capacity for (start, end), capacity in edges.items() if end in side and start not in side)
        assert CPU in side and GPU not in side and cut == networkx.minimum_cut_value(network, GPU, CPU)


def test_a_plan_departs_only_where_it_wins_with_the_rates_halved_or_doubled():
    plans = [plan(random_graph(seed), RATES) for seed in range(300)]
    assert sum(bool(each.choices) for each in plans) > 50
    for each in filter(lambda each: each.choices, plans):
        for launch, crossing in itertools.product((0.5, 1, 2), repeat=2):
            rates = Rates(RATES.launch * launch, RATES.crossing * crossing)
            assert each.after.at(rates) < each.before.at(rates)


def test_the_order_of_the_ops_does_not_matter():
    for graph in map(random_graph, range(100)):
        backwards = PricedGraph(dict(reversed(graph.ops.items())), graph.links[::-1])
        assert plan(backwards, RATES).choices == plan(graph, RATES).choices


@pytest.mark.parametrize(
    ("ops", "expected"),
    [
        ([TINY] * 40, {"move": 40}),
        ([TINY] * 8, {}),  # it would gain 84 µs, and lose if copies cost more
        ([HEAVY] * 40, {}),
        ([HEAVY, lacking(55), HEAVY], {}),
        ([HEAVY, lacking(1), HEAVY], {"replace": 1}),
        ([HEAVY, lacking(9, on_cpu=20e-3), HEAVY], {"replace": 1}),
        ([HEAVY, TINY, lacking(), TINY, lacking(), HEAVY], {"move": 2}),
        ([*[TINY] * 6, Options(Price(1), None), *[TINY] * 40], {"move": 40}),
    ],
)
def test_what_becomes_of_a_chain(ops, expected):
    choices = list(plan(chain(*ops), RATES).choices.values())
    assert {choice: choices.count(choice) for choice in choices} == expected


def test_a_tensor_is_copied_once_however_many_read_it():
    readers = {str(number): TINY for number in range(30)}
    graph = PricedGraph(readers, [Link((GPU, *readers), COPY)])
    assert plan(graph, RATES).after.crossings == 1


def test_what_fusions_saved_counts_towards_the_margin():
    assert len(plan(chain(*[TINY] * 8), RATES, launches_saved=50).choices) == 8


def test_of_two_plans_that_are_about_as_fast_the_one_without_a_fallback_is_taken():
    graph = chain(*[HEAVY] * 5, lacking(7), HEAVY)  # 420 µs in place of 385
    assert plan(graph, RATES, launches_saved=50).choices == {"5": "replace"}
    assert plan(chain(HEAVY, lacking(20), HEAVY), RATES, launches_saved=50).choices == {}


def test_a_tie_is_no_win():
    assert not wins(Price(1), Price(1), RATES)
