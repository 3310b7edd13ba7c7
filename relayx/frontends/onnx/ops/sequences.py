"""Sequences inside a model, which exporters write for Python's lists. Only their tensors reach the IR."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from relayx.frontends.common import toolkit as tk
from relayx.frontends.common.ops.indexing import gather
from relayx.frontends.common.ops.shapes import pieces, split_up
from relayx.frontends.common.support import MAX_NODES
from relayx.frontends.common.values import Value, constant
from relayx.frontends.onnx.ops.registry import rule
from relayx.frontends.onnx.ops.shapes import Filled
from relayx.graph.dim import Shape

#: The ops that make a sequence from tensors.
SOURCES = frozenset({"SequenceEmpty", "SequenceConstruct", "SplitToSequence"})
#: The ops that may read one.
READERS = frozenset("SequenceAt SequenceErase SequenceInsert SequenceLength ConcatFromSequence Identity Loop".split())


def _axis_first(x: Value, axis: int) -> Value:
    return tk.transpose(x, [axis, *(other for other in range(x.rank) if other != axis)])


def _first_to(x: Value, axis: int) -> Value:
    """Moves the first axis to that place."""
    return tk.transpose(x, [*range(1, axis + 1), 0, *range(axis + 1, x.rank)])


def _second_to(stack: Value, axis: int) -> Value:
    """Moves the first axis of each row to that place."""
    return tk.transpose(stack, [0, *range(2, axis + 2), 1, *range(axis + 2, stack.rank)])


def joined(first: Value, later: Value) -> Value:
    """Appends the rows of a loop. If it never ran, its output may not have their extents."""
    (count, *own), (_, *wanted), fault = tk.extents(later), tk.extents(first), "the tensors that it joins differ"
    if first.rank != later.rank:
        raise tk.invalid(f"{fault} in rank")
    if len(axes := _unequal_axes([first.shape[1:], later.shape[1:]])) > 1:  # The reshape checks only their product.
        fits = functools.reduce(operator.and_, (constant(0).like(own[axis]).equals(wanted[axis]) for axis in axes))
        later = tk.take(later, tk.required(fits | constant(0).equals(count), tk.positions(count), fault), 0)
    return tk.concat([first, tk.reshape(later, [count, *wanted])], 0)


def _unequal_axes(shapes: Sequence[Shape]) -> list[int]:
    return [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]


@dataclass(frozen=True)
class Pieces:
    """Any number of tensors that differ in their extent along `axis`, which `sizes` lists.

    `rows` has them one after another, each with that axis first.
    """

    rows: Value
    sizes: Value
    axis: int

    def item(self, position: Value) -> Value:
        at = tk.positions(tk.extent(self.sizes, 0))
        start = tk.reduce("Sum", tk.where(at < gather(at, position), self.sizes, 0), [0], keepdims=0)
        return _first_to(tk.take(self.rows, tk.positions(gather(self.sizes, position)) + start, 0), self.axis)

    def stacked(self) -> Value:
        count, (total, *rest) = tk.extent(self.sizes, 0), tk.extents(self.rows)
        each = constant(0).like(total) / tk.maximum(constant(0).like(count), 1)
        others = tk.reduce("Sum", tk.where(self.sizes.equals(each), constant(0), 1), [0], keepdims=0)
        [size] = tk.checked(others.equals(0), [each], "the tensors of a sequence differ in shape")
        return _second_to(tk.reshape(self.rows, [count, size, *rest]), self.axis)


@dataclass(eq=False, kw_only=True)
class TensorList(Value):
    """The rows of `stack` or else the `pieces`, whose number may be dynamic, and then `items`."""

    shape: tuple[()] = ()
    dtype: str = "sequence"
    stack: Value | None = None
    pieces: Pieces | None = None
    items: tuple[Value, ...] = ()
    #: If it starts with what a loop's earlier steps have appended, which this step cannot read, a token for that.
    grows: object = None

    @property
    def is_listed(self) -> bool:
        """Whether `items` are all its tensors."""
        return not (self.stack or self.pieces or self.grows)

    def stacked(self) -> Value:
        """Returns all its tensors as the rows of one. They must have one shape."""
        self.check_readable()
        parts = [
            *filter(None, [self.pieces.stacked() if self.pieces else self.stack]),
            *(tk.unsqueeze(item, 0) for item in self.items),
        ]
        if not parts:
            raise tk.invalid("it reads an empty sequence")
        return tk.concat(parts, 0)

    def along(self, axis: int) -> Pieces:
        """Returns all its tensors as pieces. They must agree along their other axes."""
        self.check_readable()
        parts = [Pieces(_axis_first(x, axis), tk.pack([tk.extent(x, axis)]), axis) for x in self.items]
        if self.pieces and self.pieces.axis == axis:
            parts.insert(0, self.pieces)
        elif stack := self.pieces.stacked() if self.pieces else self.stack:
            rows = tk.transpose(stack, [0, axis + 1, *(other for other in range(1, stack.rank) if other != axis + 1)])
            count, each, *rest = tk.extents(rows)
            sizes = tk.broadcast_to(constant(0).like(each), [count])
            parts.insert(0, Pieces(tk.reshape(rows, [count * each, *rest]), sizes, axis))
        return Pieces(tk.concat([x.rows for x in parts], 0), tk.concat([x.sizes for x in parts], 0), axis)

    def followed_by(self, later: "TensorList") -> "TensorList":
        """Appends the stack or the pieces that a loop has made."""
        if self.is_listed and not self.items:
            return later
        shapes = [*(x.shape for x in self.items), *(x.stack.shape[1:] for x in (self, later) if x.stack)]
        axes = [x.pieces.axis for x in (later, self) if x.pieces][:1] or _unequal_axes(shapes)
        if len(axes) != 1:
            return TensorList(stack=joined(self.stacked(), later.stacked()))
        a, b = self.along(axes[0]), later.along(axes[0])
        return TensorList(pieces=Pieces(joined(a.rows, b.rows), tk.concat([a.sizes, b.sizes], 0), axes[0]))

    def listed(self) -> list[Value]:
        self.check_readable()
        if self.pieces:
            return [*(self.pieces.item(constant(i)) for i in range(*tk.static(self.pieces.sizes.shape))), *self.items]
        rows = [tk.pick(self.stack, 0, i) for i in range(*tk.static(self.stack.shape[:1]))] if self.stack else []
        return [*rows, *self.items]

    def check_readable(self) -> None:
        if self.grows:
            raise tk.unsupported("reading a sequence in the loop that appends to it")


def _index(position: Value, most: int, count: int) -> int:
    [index] = tk.integers(position, "position")
    if not -count <= index <= most:
        raise tk.invalid(f"the position {index} is out of range for a sequence of {count}")
    return index


@rule("SequenceEmpty SequenceConstruct")
def construct(*items: Value, dtype: int = 1) -> Value:
    return TensorList(items=items)


@rule("SplitToSequence")
def split(x: Value, sizes: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Value:
    axis = tk.axis_of(axis, x.rank)
    if sizes is None:
        rows = _axis_first(x, axis)
        return TensorList(stack=tk.unsqueeze(rows, axis + 1) if keepdims else rows)
    if not sizes.is_static or not (sizes.rank or (sizes.array is not None and isinstance(x.shape[axis], int))):
        return _split_at_run_time(_axis_first(x, axis), sizes, axis)
    if sizes.rank:
        return TensorList(items=tuple(split_up(x, sizes, axis=axis, outputs=0)))
    [step], [length] = tk.integers(sizes, "split"), tk.static([x.shape[axis]])
    if step < 1 or length > step * MAX_NODES:
        raise tk.invalid(f"it cannot split {x} into pieces of {step}")
    return TensorList(items=tuple(pieces(x, axis, [*range(0, length, step), length])))


def _split_at_run_time(rows: Value, sizes: Value, axis: int) -> TensorList:
    """Splits the first axis into a number of pieces that only the call knows, and moves it back to `axis`."""
    (total, *rest), fault = tk.extents(rows), "the sizes in `split` do not fit the axis"
    if isinstance(sizes, Filled):  # the pieces keep a static extent
        stack = tk.reshape(rows, [tk.extent(sizes, 0), *tk.integers(sizes.fill, "split"), *rest])
        return TensorList(stack=_second_to(stack, axis))
    sizes = sizes.astype("int64")
    if sizes.rank:
        fits = tk.reduce("Sum", sizes, [0], keepdims=0).equals(total)
        return TensorList(pieces=Pieces(rows, tk.required(fits & (sizes >= 0), sizes, fault), axis))
    step = constant(0).like(tk.checked(sizes > 0, tk.unpack(tk.reshape(sizes, [1]), "split"), fault)[0])
    step = tk.minimum(step, step.like(total) + 1)  # A larger step could overflow.
    starts = tk.positions((step + total - 1) / step) * step
    return TensorList(pieces=Pieces(rows, tk.minimum(starts.like(total) - starts, step), axis))


@rule("SequenceInsert")
def insert(x: TensorList, item: Value, position: Value | None = None) -> Value:
    if position is None:
        return replace(x, items=(*x.items, item))
    items = x.listed()
    items.insert(_index(position, len(items), len(items)), item)
    return TensorList(items=tuple(items))


@rule("SequenceErase")
def erase(x: TensorList, position: Value | None = None) -> Value:
    items = x.listed()
    del items[_index(position or constant(-1), len(items) - 1, len(items))]
    return TensorList(items=tuple(items))


@rule("SequenceAt")
def item_at(x: TensorList, position: Value) -> Value:
    if x.pieces:
        return x.along(x.pieces.axis).item(tk.reshape(position, []).astype("int64"))
    if x.stack or position.array is None:
        return gather(x.stacked(), tk.reshape(position, []), axis=0)
    return x.listed()[_index(position, len(x.items) - 1, len(x.items))]


@rule("SequenceLength")
def length_of(x: TensorList) -> Value:
    x.check_readable()
    rows = x.pieces.sizes if x.pieces else x.stack
    return constant(len(x.items)) + (tk.extent(rows, 0) if rows else 0)


@rule("ConcatFromSequence")
def concatenate(x: TensorList, *, axis: int, new_axis: int = 0) -> Value:
    if x.items and x.is_listed:
        return (tk.stack if new_axis else tk.concat)(x.items, axis)
    if not new_axis and (like := x.pieces.rows if x.pieces else next(iter(x.items), None)):
        axis = tk.axis_of(axis, like.rank)
        return _first_to(x.along(axis).rows, axis)
    rows = x.stacked()
    axis = tk.axis_of(axis, rows.rank - 1 + new_axis)
    rows = _first_to(rows, axis)
    sizes = tk.extents(rows)
    return rows if new_axis else tk.reshape(rows, [*sizes[:axis], sizes[axis] * sizes[axis + 1], *sizes[axis + 2 :]])
