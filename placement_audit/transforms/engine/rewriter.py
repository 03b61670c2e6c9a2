"""Rewrite a function and all that it calls. The gate runs the result, and an audit judges it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from placement_audit import errors
from placement_audit.compat import runtime_functions
from placement_audit.compat.graphs import FunctionDef, attrs_of, interface_of, must_compile, named_functions
from placement_audit.compat.runtime_functions import Library, TracedFunction
from placement_audit.compat.types import Proto
from placement_audit.graph.op_facts import CALLS, CONDITIONALS, DATASET_LOOPS, LOOPS, PLANNED, is_fused_rnn
from placement_audit.graph.trace import Function, Origin, Trace
from placement_audit.targets import Target
from placement_audit.tracing.function_defs import FunctionReader, read_reachable
from placement_audit.transforms import registry
from placement_audit.transforms.engine import constants
from placement_audit.transforms.engine.body import Body, Call, CallTree, Note, Shapes
from placement_audit.transforms.engine.need import can_run_on_cpu
from placement_audit.transforms.engine.pricing import Extent, PricedFunction, Pricing, is_held_on_gpu
from placement_audit.transforms.engine.replacer import LOCK, Wanted, replacer_for
from placement_audit.transforms.op import Refusal
from placement_audit.transforms.patterns.planning import pin
from placement_audit.transforms.planner import rates_of, wins
from placement_audit.transforms.registry import FunctionRewrite, OpRewrite, Stage, Transform
from placement_audit.transforms.selection import MOVE, Change, Estimate, Selection, merged

# Not "_rewritten": TensorFlow gives that to the branches and loop bodies that it differentiates.
SUFFIX = re.compile(r"_for_metal_\d+")
_NOT_FASTER = "its replacement is not estimated to be clearly faster than the CPU"
_serials = itertools.count(1)
_CALLERS = (*sorted(CALLS | CONDITIONALS | LOOPS), "For", *sorted(DATASET_LOOPS))
_INTERFACE_ATTRS = ("api_implements", "forward_function_name", "backward_function_name")


class RewrittenFunction(NamedTuple):
    entry: str  # the function to call: the original, if nothing needed a change
    bodies: dict[str, Body]  # the new functions, by name
    changes: tuple[Change, ...]
    unsafe: tuple[Change, ...]  # the refusals after which the GPU would compute wrong numbers
    estimate: Estimate | None  # None without planning
    called: dict[str, TracedFunction]  # the functions that replacements call

    def register(self) -> contextlib.ExitStack:
        """Keep the new functions, and those that they call, in the runtime until the result is closed."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.called.clear)
            for name, body in self.bodies.items():
                runtime_functions.add_function(body.definition)
                stack.callback(runtime_functions.remove_function, name)
            return stack.pop_all()


def rewrite(
    call: Call, library: Library, target: Target, selection: Selection, extent: Extent | None = None
) -> RewrittenFunction:
    with LOCK:
        rewriter = _Rewriter(call.function, library, target, selection, extent or Extent())
        entry = rewriter.function(call)
        changes, unsafe = merged(rewriter.changes), merged(rewriter.unsafe)
        return RewrittenFunction(entry, rewriter.bodies, changes, unsafe, rewriter.estimates.get(call), library.owned())


class _Rewriter:
    def __init__(self, entry: str, library: Library, target: Target, selection: Selection, extent: Extent) -> None:
        self.bodies: dict[str, Body] = {}
        self.changes: list[Change] = []
        self.unsafe: list[Change] = []
        self.estimates: dict[Call, Estimate] = {}
        self._library = library
        self._selection = selection
        self._replacer = replacer_for(target)
        self._tree = CallTree(entry, library, self._replacer)
        self._names: dict[Call, str] = {}
        self._functions = [record for record in registry.rewrites().values() if isinstance(record, FunctionRewrite)]
        self._rates = rates_of(target.costs)
        self._pricing = Pricing(self._tree, extent, self._replacement, selection.skip)
        self._may_plan = selection(registry.rewrites()[MOVE]) and not target.measurements.rewrite_is_wrong(MOVE)

    def function(self, call: Call) -> str:
        """The name of the function to run for this call."""
        if call not in self._names:
            self._names[call] = call.function  # a function may call itself
            body = Body(call, self._tree)
            if interface := interface_of(body.definition):
                self._implementations(call, interface)
            elif self._edit(body):
                self._names[call] = self._publish(body, f"_for_metal_{next(_serials)}")
        return self._names[call]

    def _publish(self, body: Body, suffix: str) -> str:
        name = body.definition.signature.name = body.call.function + suffix
        self.bodies[name] = body
        return name

    def _implementations(self, call: Call, interface: str) -> None:
        """Keras 2 calls an RNN's CPU function, and Grappler swaps in the GPU one, which no node names.

        All are copied under a new interface name, since under the old one Grappler could still pick an original.
        """
        if call.on_cpu:
            return
        bodies = [Body(Call(name), self._tree) for name in self._library.implementations(interface)]
        on_gpu = [body for body in bodies if _preferred_device(body) == b"GPU"]
        edited = [self._edit(body) for body in bodies if not (on_gpu and _preferred_device(body) == b"CPU")]
        suffix, role = f"_for_metal_{next(_serials)}", _role(self._library[call.function].definition)
        chosen = next((body.call for body in on_gpu if _role(body.definition) == role), call)
        self.estimates[call] = self.estimates.get(chosen, Estimate())
        for body in bodies:
            if any(edited):
                for name in set(_INTERFACE_ATTRS).intersection(body.definition.attr):
                    body.definition.attr[name].s += suffix.encode()
            self._names[body.call] = self._publish(body, suffix) if any(edited) else body.call.function

    def _edit(self, body: Body) -> bool:
        """Returns whether the function has changed."""
        if body.call.moved:
            for node in body.nodes.values():
                pin(node)
            self._edit_callees(body)
            return True
        changed = self._run_stage(body, "first")
        if must_compile(body.definition):
            return changed
        if self._plans(body):
            priced = functools.cache(lambda: PricedFunction(self._pricing, body))
            body.is_worth_unrolling = lambda names: priced().is_worth_unrolling(names)
        changed |= self._run_stage(body, "before")
        changed |= self._replace(body, lambda record, node: not (self._plans(body) and self._is_a_choice(record, node)))
        if self._plans(body):
            changed |= self._plan(body)
        changed |= self._run_stage(body, "after")
        return self._edit_callees(body) or changed

    def _plans(self, body: Body) -> bool:
        return self._may_plan and not body.call.on_cpu

    def _is_a_choice(self, record: OpRewrite, node: Proto) -> bool:
        """Whether the rewrite only spares the node a fallback, and so is worth no more than the time that it saves."""
        is_selected = self._selection(record, node.op)
        return is_selected and record.fixes == "slow" and not self._replacer.needs.on_gpu(node)

    def _replacement(self, body: Body, name: str) -> Body | None:
        _, found = self._replacer.replacement(body, body.nodes[name], self._is_a_choice)
        return None if isinstance(found, str) else found.template

    def _plan(self, body: Body) -> bool:
        faults: list[str] = []
        with errors.reported("Planning", faults):
            priced = PricedFunction(self._pricing, body)
            plan = priced.plan()
            body.moves = priced.moves(plan)
        if faults:
            self.changes.append(Change(MOVE, "A function", 1, faults[0]))
            return False
        self.estimates[body.call] = Estimate(plan.before.at(self._rates), plan.after.at(self._rates))
        for node in (body.nodes[name] for name in sorted(body.moves.all_on_cpu.difference(plan.choices))):
            record, found = self._replacer.replacement(body, node, self._is_a_choice)
            if record is not None:
                self._note(record, Note(node.op, node.name, found if isinstance(found, str) else _NOT_FASTER))
        changed = self._replace(body, lambda record, node: plan.choices.get(node.name) == "replace")
        return self._run_stage(body, "plan") | changed

    def _replace(self, body: Body, is_wanted: Wanted) -> bool:
        changed = False
        wanted: Wanted = lambda record, node: self._selection(record, node.op) and is_wanted(record, node)  # noqa: E731
        for record, note in self._replacer.replace_ops(body, wanted):
            if note.reason and record.fixes == "wrong-numbers" and can_run_on_cpu(body, node := body.nodes[note.node]):
                pin(node)
                self.changes.append(Change(record.name, note.op, 1, f"{note.reason}, so it runs on the CPU"))
                changed = True
            else:
                changed |= self._note(record, note)
        return changed

    def _note(self, record: Transform, note: Note) -> bool:
        self.changes.append(Change(record.name, note.op, 1, note.reason))
        if note.reason is not None and record.fixes == "wrong-numbers":
            self.unsafe.append(self.changes[-1])
        return note.reason is None

    def _run_stage(self, body: Body, stage: Stage) -> bool:
        changed = False
        for record in self._functions:
            if record.stage != stage or (record.triggers and record.triggers.isdisjoint(body.by_op)):
                continue
            if record.defects and self._replacer.needs.defects.keys().isdisjoint(record.defects):
                continue
            body.selected = self._selection(record)
            if body.selected or (stage == "after" and record.fixes != "slow" and body.sources):
                for note in self._run(record, body):
                    changed |= self._note(record, note)
        return changed

    def _run(self, record: FunctionRewrite, body: Body) -> list[Note]:
        saved, faults = FunctionDef(), list[str]()
        saved.CopyFrom(body.definition)
        body.notes = []
        with errors.reported(f"The rewrite {record.name}", faults):
            try:
                with self._replacer.running(record):
                    record.edit(body)
                if any(note.reason is None for note in body.notes):
                    self._replacer.check_measurements(record)
                    body.commit()
                    if record.is_a_choice and self._plans(body):
                        self._check_gain(body, saved)
                return body.notes
            except Refusal as refusal:
                faults.append(str(refusal))
        body.roll_back(saved)
        notes = body.notes or [Note(min(record.triggers.intersection(body.by_op), default=record.name), "")]
        return [note._replace(reason=note.reason or faults[0]) for note in notes]

    def _check_gain(self, body: Body, original: Proto) -> None:
        """Refuse an edit unless the function's plan is then faster than without it."""
        edited, prices = body.definition, []
        for definition in (original, edited):
            body.roll_back(definition)
            prices.append(PricedFunction(self._pricing, body).plan().after)
        if not wins(prices[1], prices[0], self._rates):
            raise Refusal(_NOT_FASTER)

    def _edit_callees(self, body: Body) -> bool:
        # Every call is described before any is renamed, since a constant may be traced through another call.
        direct = [
            (node, _call(body, node, op)) for op in filter(body.is_function, body.by_op) for node in body.by_op[op]
        ]
        named = [
            (node, callee, self._call_of(body, node, callee.name))
            for node in body.of_type(*_CALLERS)
            for callee in self._callees(body, node)
        ]
        calls: dict[str, list[Call]] = defaultdict(list)
        for node, call in direct:
            node.op = self.function(call)
            calls[node.name].append(call)
        for node, callee, call in named:
            callee.name = self.function(call)
            calls[node.name].append(call)
        for name, made in calls.items() if body.call in self.estimates else ():
            self.estimates[body.call] = self.estimates[body.call].plus(self._estimate_of(body, body.nodes[name], made))
        return any(self._names[call] != call.function for made in calls.values() for call in made)

    def _estimate_of(self, body: Body, node: Proto, calls: Sequence[Call]) -> Estimate:
        """What the node's functions add. A loop over a sequence is in its own function's plan, with all its turns."""
        if node.op in LOOPS and not self._pricing.runs_steps([call.function for call in calls]):
            return Estimate()
        estimates = [self.estimates.get(call, Estimate()) for call in calls]
        if node.op in CONDITIONALS:  # beside a fused RNN kernel, Keras 2 has a loop for masks that the kernel refuses
            return min(estimates) if interface_of(body.definition) else max(estimates)
        return functools.reduce(Estimate.plus, estimates)

    def _call_of(self, body: Body, node: Proto, function: str) -> Call:
        call, definition = _call(body, node, function), self._library[function].definition
        if node.op in DATASET_LOOPS:  # the function takes an element in place of the dataset, and the captures last
            shift = len(definition.signature.input_arg) - len(body.inputs(node))
            resources = frozenset(position + shift for position in call.cpu_resources)
            return Call(function, False, resources, cpu_tensors=frozenset(range(len(definition.signature.input_arg))))
        if interface_of(definition):
            return Call(function, call.on_cpu)  # all calls share one copy, as they share one interface
        return call

    def _callees(self, body: Body, node: Proto) -> list[Any]:
        callees = named_functions(node)
        if node.op == "ScanDataset" and attrs_of(node)["use_default_device"]:
            return []
        if node.op in CONDITIONALS and not self._may_plan and interface_of(body.definition):
            # Beside a fused RNN kernel, Keras 2 has a loop for masks that the kernel refuses. Only a plan helps there.
            return [each for each in callees if any(map(is_fused_rnn, body.callee(each.name).by_op))] or callees
        return callees


def _preferred_device(body: Body) -> bytes | None:
    return getattr(body.definition.attr.get("api_preferred_device"), "s", None)


def _call(body: Body, node: Proto, function: str) -> Call:
    # A For's body takes the counter, where the op takes its start, limit and step.
    given = body.inputs(node)[1 if node.op in CONDITIONALS else 2 if node.op == "For" else 0 :]
    on_cpu = frozenset(i for i, x in enumerate(given) if body.call.cpu_resources and body.is_cpu_resource(x))
    values: tuple[Any, ...] = ()
    if node.op in CALLS or node.op in CONDITIONALS:
        values = tuple(body.value(x) if body.dtype(x) in constants.DTYPES else None for x in given)
    if all(value is None for value in values):
        values = ()
    if body.is_pinned(node):
        return Call(function, True, on_cpu, values, moved=PLANNED in node.attr)
    arriving = frozenset(i for i, x in enumerate(given) if node.op not in LOOPS and _is_on_cpu(body, x))
    return Call(function, False, on_cpu, values, arriving, is_held_on_gpu(node.device, body.call))


def _is_on_cpu(body: Body, reference: str) -> bool:
    name = body.origin(reference).partition(":")[0]
    return name in body.moves.all_on_cpu or body.arguments.get(name) in body.call.cpu_tensors


def _role(definition: Proto) -> list[bool]:
    """Whether an implementation is a forward pass, a backward pass or neither."""
    return [name in definition.attr for name in _INTERFACE_ATTRS]


def rewritten(trace: Trace, target: Target, selection: Selection) -> Trace:
    nodes = {name: {node.name: node for node in function.nodes} for name, function in trace.functions.items()}

    def shapes(function: str, node: str) -> Shapes:
        return [output.shape for output in nodes[function][node].outputs] if node in nodes[function] else None

    library = Library()
    for name, function in trace.functions.items():
        library[name] = TracedFunction(function.definition, functools.partial(shapes, name))
    on_cpu = frozenset(i for i, argument in enumerate(trace.arguments) if argument.device == "CPU")
    resources = frozenset(i for i in on_cpu if trace.arguments[i].kind not in ("data", "constant"))
    call = Call(trace.entry, trace.device_scope == "CPU", resources, cpu_tensors=on_cpu - resources)
    result = rewrite(call, library, target, selection, Extent.of(trace.batch_size, trace.sequence_length))
    library.update({name: TracedFunction(body.definition, body.shapes) for name, body in result.bodies.items()})
    reader = FunctionReader(library)

    def origin(body: Body | None, name: str) -> Origin:
        function, node = body.sources.get(name, (body.call.function, name)) if body else ("", "")
        return nodes[function][node].origin if node in nodes.get(function, ()) else Origin()

    def read(name: str) -> Function:
        origins = functools.partial(origin, result.bodies.get(name))
        return trace.functions.get(name) or reader.read(library[name].definition, library[name].shapes, origins)

    functions = read_reachable([result.entry], read, library.implementations)
    return dataclasses.replace(
        trace,
        entry=result.entry,
        functions=functions,
        compiled_with_xla=bool(functions[result.entry].attrs.get("_XlaMustCompile")),
        rewrites=result.changes,
    )
