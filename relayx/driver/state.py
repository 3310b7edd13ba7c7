"""Pair a model's outputs with the inputs that they feed, and lay out the caches among them so that they grow in place.

A cache is an output that is its input with more appended along one axis. It is stored with that axis outermost, so the
old value is a prefix of the new, and both can be the same memory. Its declared shape stays as it was.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from relayx import dialects
from relayx.driver import metadata
from relayx.errors import Error
from relayx.graph.ops import op_def
from relayx.graph.view import Graph, Node
from relayx.passes import drafts
from relayx.rules.draft import Draft
from relayx.runtime.contents import State
from relayx.runtime.signature import TensorSpec

#: What marks a name as the new value of some state, and what may mark it as the old one.
_NEW = re.compile(
    r"^(present(_key_values)?|new|next|out|updated)(?=[._\d])|[._](new|next|out)$|(?<=^[hc])_?n$|(?<=state)N$"
)
_OLD = re.compile(r"^(past(_key_values)?|old|prev|in)(?=[._\d])|[._](old|prev|in)$|(?<=^[hc])_?0$")


def is_auto(wanted: Any) -> bool:
    return isinstance(wanted, str) and wanted == "auto"


def declared(mod: Any, wanted: Any, *, may_grow: bool) -> tuple[Any, list[State]]:
    """Returns the module, with its caches laid out if they `may_grow`, and its state as a user's `state` names it."""
    dialect = dialects.of(mod)
    mod, graphs = dialect.read_agreeing(mod) if may_grow else dialect.read_typed(mod, Graph.walk)
    inputs, outputs = metadata.specs(mod, graphs["main"])
    states = [State(*pair) for pair in _pairs(wanted, inputs, outputs)]
    if may_grow:
        mod, states = _with_caches(mod, graphs, states)
    given = {n for i, spec in enumerate(inputs) if i not in {item.input for item in states} for n in spec.shape or ()}
    for state in (state for state in states if state.axis is not None):
        extents = zip(inputs[state.input].shape or (), outputs[state.output].shape or (), strict=True)
        for axis, pair in enumerate(extents):
            if axis != state.axis and not any(isinstance(n, int) or (n and n in given) for n in pair):
                raise Error(
                    f"no other input shows the extent of axis {axis} of the state {inputs[state.input].name!r}, so it "
                    "cannot start empty; give that axis a size, or the name of another input's axis"
                )
    return mod, states


def _pairs(wanted: Any, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> list[tuple[int, int]]:
    """Returns the position of each input that is state, with that of its output."""
    old, new = ({spec.name: position for position, spec in enumerate(side)} for side in (inputs, outputs))
    listing = f"its outputs are {_some(new)}, and its inputs {_some(old)}"
    if is_auto(wanted):
        stems = {_stem(_OLD, name): name for name in old}
        wanted = {name: stems[_stem(_NEW, name)] for name in new if _NEW.search(name) and _stem(_NEW, name) in stems}
        wanted |= {f"new.{name}": name for name in old if f"new.{name}" in new}
        if not wanted:
            raise Error(f"no names of the model look like state; {listing}; give `state` as {{output: input}}")
    if not isinstance(wanted, Mapping) or not wanted:
        raise Error(f"`state` is 'auto', or maps each output's name to that of the input that it feeds, not {wanted!r}")
    for result, name in wanted.items():
        if not (isinstance(result, str) and isinstance(name, str) and result in new and name in old):
            raise Error(f"`state` pairs {result!r} with {name!r}, which is no output and input of the model; {listing}")
        before, after = inputs[old[name]], outputs[new[result]]
        if not _can_feed(after, before):
            raise Error(
                f"the output {result!r} is {after.dtype} of shape {after.shape}, so it cannot feed the input {name!r}, "
                f"which is {before.dtype} of shape {before.shape}; correct `state`"
            )
    if len(set(wanted.values())) < len(wanted):
        raise Error("`state` has two outputs that feed one input; give each input once")
    if len(wanted) == len(outputs):
        raise Error("`state` has every output of the model, so a session would return nothing; leave one out")
    return [(old[name], new[result]) for result, name in wanted.items()]


def _stem(marks: re.Pattern[str], name: str) -> str:
    return re.sub(r"[._]+", ".", marks.sub("", name)).strip(".")


def _some(names: Mapping[str, int]) -> str:
    return ", ".join(map(repr, list(names)[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _can_feed(output: TensorSpec, spec: TensorSpec) -> bool:
    if output.dtype != spec.dtype or output.shape is None or spec.shape is None or len(output.shape) != len(spec.shape):
        return False
    return all(
        a == b or not (isinstance(a, int) and isinstance(b, int)) for a, b in zip(output.shape, spec.shape, strict=True)
    )


def _with_caches(mod: Any, graphs: drafts.Graphs, states: Sequence[State]) -> tuple[Any, list[State]]:
    main, draft = graphs["main"], Draft(graphs["main"], dialects.of(mod).builder().maker())
    results = list(main.outputs)
    if any(node.type.fields is not None for node in results):
        return mod, list(states)
    laid_out = []
    for state in states:
        joined = results[state.output]
        is_cache = results.count(joined) == 1 and _appends_to(joined, main.inputs[state.input])
        laid_out.append(replace(state, axis=_lay_out(draft, joined)) if is_cache else state)
    return drafts.applied(mod, graphs, [("main", draft)]) if draft.is_changed else mod, laid_out


def _appends_to(joined: Node, past: Node) -> bool:
    """Returns whether a node is an input with more appended along a dynamic axis, and nothing else reads its data."""
    if joined.op != "concatenate" or joined.inputs[0].op != "tuple" or not joined.type.is_named:
        return False
    reader, (value, *rest) = joined.inputs[0], joined.inputs[0].operands
    if value in rest or reader.users != [joined] or not all(part.type.is_named for part in reader.operands):
        return False
    while not value.is_output and all(user is reader or op_def(user.op).reads_shape_only for user in value.users):
        if value is past:
            return not isinstance(past.shape[joined.attrs["axis"]], int)
        if not (dialects.installed().only_defines_extents(value) and value.operands):
            break
        reader, value = value, value.operands[0]
    return False


def _lay_out(draft: Draft, joined: Node) -> int:
    """Stores a concatenation with its axis outermost, and takes its first part to be stored so. Returns the axis."""
    axis, (past, *added) = joined.attrs["axis"] % len(joined.shape), joined.inputs[0].operands
    if axis == 0:
        return axis
    order = [axis, *(other for other in range(len(joined.shape)) if other != axis)]

    def call(op: str, value: Any, **attrs: Any) -> Node:
        return draft.maker.call(op, [value], attrs, joined)

    parts = [call("reshape", past, newshape=tuple(past.dims[i] for i in order))]
    stored = call("concatenate", [*parts, *(call("transpose", part, axes=tuple(order)) for part in added)], axis=0)
    shown = call("transpose", stored, axes=tuple(map(order.index, range(len(order)))))
    result = draft.graph.result
    draft.replace({joined: shown})
    draft.rewire([result], shown, output := call("reshape", stored, newshape=joined.dims), shown)
    if joined.native.exported:
        draft.maker.export(output)
    return axis
