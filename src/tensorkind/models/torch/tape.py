"""Writes down the operators that a call runs, as functions of values.

No compiler is involved, so any Python code will do. A tensor is known by the memory that it views. An operator that
writes in place is recorded as returning a new value, and other views of that memory are brought up to date when read.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from tensorkind.models.calls import Call, CallLog, Ref, flattened, mapped
from tensorkind.models.torch.tensors import is_plain, spec_of

aten = torch.ops.aten
Origin = tuple[str | None, str | None]  # a module's path, and a line of source
DECISIONS = ("item", "is_nonzero", "_local_scalar_dense", "equal", "allclose")  # these hand a value to Python
_LEAKS = (*DECISIONS, "resolve_conj")  # the last is all that shows of `tolist` and `numpy`
_COPIES = ("clone", "contiguous", "lift_fresh_copy", "alias_copy", "detach_copy")
_CASTS = ("to", "_to_copy", "type_as")
_RESHAPES = ("view", "_unsafe_view", "view_as", "reshape_as", "_reshape_alias")
_UNINITIALIZED = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    reading: Hashable  # the element type, and any lazy change of sign


@dataclass
class _Memory:
    known: dict[View, tuple[Ref, int]] = field(default_factory=dict)  # with the number of writes that each has seen
    writes: list[tuple[View, Ref]] = field(default_factory=list)
    is_foreign: bool = True  # it was there before the call


@dataclass(frozen=True)
class InPlace:
    """An operator that writes to some of its arguments, made to return changed copies of them."""

    operator: Any
    written: tuple[int | str, ...]  # by position or by keyword

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        arguments |= {key: mapped(arguments[key], torch.clone) for key in self.written}
        returned = self.operator(*(arguments[at] for at in range(len(args))), **{key: arguments[key] for key in kwargs})
        return [arguments[key] for key in self.written], returned


@dataclass(frozen=True)
class _Assignment:
    """One view of some memory, after its arguments were written to other views of it in turn."""

    wanted: View
    views: Sequence[View]
    __name__ = "assign"

    def __call__(self, *values: torch.Tensor) -> torch.Tensor:
        size = 1 + max(
            view.offset + sum(max(length - 1, 0) * step for length, step in zip(view.shape, view.strides, strict=True))
            for view in (self.wanted, *self.views)
        )
        memory, places = values[0].new_zeros(size), torch.arange(size, device=values[0].device)
        for view, value in zip(self.views, values, strict=True):
            memory[places.as_strided(*view[:3])] = value.to(memory.dtype)
        return memory.as_strided(*self.wanted[:3]).clone()


def operator_name(target: Any) -> str:
    """Without its overload, and without the underscore that marks an in-place form."""
    if isinstance(target, InPlace):
        return operator_name(target.operator).strip("_")
    return str(getattr(target, "overloadpacket", target).__name__)


def _view_of(tensor: torch.Tensor) -> View:
    if not is_plain(tensor):
        return View((), (), 0, None)
    reading = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), reading)


def _written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[int | str, ...]:
    schema = getattr(operator, "_schema", None)
    if schema is None or not schema.is_mutable:
        return ()
    arguments: dict[Any, Any] = dict(enumerate(args)) | dict(kwargs)
    keys = (at if at < len(args) else each.name for at, each in enumerate(schema.arguments) if each.is_write)
    return tuple(key for key in keys if arguments.get(key) is not None)


class Mode(TorchDispatchMode):  # type: ignore[misc]
    """While it is entered, every operator of this thread passes through its `__torch_dispatch__`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else torch imports its compiler, which takes seconds


class Tape(Mode):
    def __init__(
        self,
        inputs: Mapping[str, torch.Tensor],
        named: Mapping[str, torch.Tensor],
        origin: Callable[[], Origin],
        before_write: Callable[[torch.Tensor], None],
    ) -> None:
        """`named` holds weights and buffers. `before_write` is told of changes to tensors that outlive the call."""
        super().__init__()
        self.log = CallLog()
        self.stored: dict[Ref, torch.Tensor] = {}
        self.may_vary = False  # whether other values of the same shapes could lead to other operators or constants
        self._origin, self._before_write = origin, before_write
        self._memories: dict[Hashable, _Memory] = {}
        self._opaque: list[torch.Tensor] = []  # known by their identity, and so kept alive
        self._named = {(self._place(each), _view_of(each)): (name, each) for name, each in reversed([*named.items()])}
        for name, tensor in inputs.items():
            self._memory(tensor).is_foreign = False
            self._bind(tensor, self._new(name, tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a wrapper, such as a quantised weight, then calls operators on what it holds
        read_args, read_kwargs = mapped((args, kwargs), self._read)
        written = _written_by(func, args, kwargs)
        changed = list(flattened([args[key] if isinstance(key, int) else kwargs[key] for key in written]))
        keeps_values = bool(written) and torch.Tag.inplace_view in func.tags
        for tensor in changed:
            if self._memory(tensor).is_foreign and not keeps_values:
                self._before_write(tensor)
        returned = func(*args, **kwargs)
        for tensor in (each for each in flattened(returned) if isinstance(each, torch.Tensor)):
            self._memories.setdefault(self._place(tensor), _Memory(is_foreign=False))
        self.may_vary |= operator_name(func) in _LEAKS or torch.Tag.dynamic_output_shape in getattr(func, "tags", ())
        call = Call(InPlace(func, written) if written else func, read_args, read_kwargs, (), *self._origin())
        self._record(call, args, [*changed, *flattened(returned)], 0 if keeps_values else len(changed))
        return returned

    def finish(self, results: Mapping[str, torch.Tensor]) -> None:
        """Names the returned tensors."""
        self.log.name_results({name: self._read(tensor) for name, tensor in results.items()}, aten.alias.default)

    def _record(self, call: Call, args: Sequence[Any], results: Sequence[Any], changed: int) -> None:
        """The first `changed` of its results were written in place."""
        name = operator_name(call.target)
        first = results[0] if results else None
        if isinstance(first, torch.Tensor) and is_plain(first) and not isinstance(call.target, InPlace):
            is_cast = name in _CASTS and is_plain(args[0])
            if name in _COPIES or (is_cast and (args[0].dtype, args[0].device) == (first.dtype, first.device)):
                if _view_of(first) not in self._memory(first).known:
                    self._bind(first, call.args[0])
                return
            if name in _UNINITIALIZED or name == "lift_fresh":  # whatever it holds when it is first read is a constant
                self._memory(first.zero_() if name in _UNINITIALIZED else first).is_foreign = False
                return
            call = _portable(call, name, args, first)
        refs: list[Ref | None] = []
        for place, result in enumerate(results):
            # One that is known already is what the operator was given, as after dropout in evaluation mode.
            if not isinstance(result, torch.Tensor) or (place >= changed and self._is_current(result)):
                refs.append(None)
                continue
            refs.append(ref := self._new("/".join(filter(None, (call.module, name))), result))
            if place < changed:
                self._memory(result).writes.append((_view_of(result), ref))
            self._bind(result, ref)
        if any(refs) or name in DECISIONS:
            self.log.calls.append(replace(call, results=refs))

    def _read(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        memory, view = self._memory(item), _view_of(item)
        if view not in memory.known:
            name, owner = self._named.get((self._place(item), view), ("constant", item))
            self.may_vary |= (self._place(item), view) not in self._named
            self._bind(item, ref := self._new(name, item))
            self.stored[ref] = item.detach() if isinstance(owner, torch.nn.Parameter) else item.detach().clone()
        ref, seen = memory.known[view]
        if later := memory.writes[seen:]:
            views, values = zip((view, ref), *later, strict=True)
            module, source = self._origin()
            self._bind(item, ref := self._new("/".join(filter(None, (module, "assign"))), item))
            self.log.calls.append(Call(_Assignment(view, views), values, {}, (ref,), module, source))
        return ref

    def _place(self, tensor: torch.Tensor) -> Any:
        if is_plain(tensor):
            return StorageWeakRef(tensor.untyped_storage())
        self._opaque.append(tensor)
        return id(tensor)

    def _memory(self, tensor: torch.Tensor) -> _Memory:
        return self._memories.setdefault(self._place(tensor), _Memory())

    def _is_current(self, tensor: torch.Tensor) -> bool:
        memory = self._memory(tensor)
        return memory.known.get(_view_of(tensor), (None, -1))[1] == len(memory.writes)

    def _bind(self, tensor: torch.Tensor, ref: Ref) -> None:
        memory = self._memory(tensor)
        memory.known[_view_of(tensor)] = ref, len(memory.writes)

    def _new(self, name: str, tensor: torch.Tensor) -> Ref:
        return self.log.add(name, spec_of(tensor))


def _portable(call: Call, name: str, args: Sequence[Any], result: torch.Tensor) -> Call:
    """The same call in a form that needs no particular order in memory, and reads no tensor for its type or shape."""
    shape, placed = list(result.shape), {"dtype": result.dtype, "device": result.device}
    if name in _CASTS:
        return replace(call, target=aten._to_copy.default, args=call.args[:1], kwargs=placed)
    if name == "expand_as" or (name in _RESHAPES and result.dtype == args[0].dtype):
        target = aten.expand.default if name == "expand_as" else aten.reshape.default
        return replace(call, target=target, args=(call.args[0], shape), kwargs={})
    if name == "as_strided":
        return replace(call, target=_Assignment(_view_of(result), [_view_of(args[0])]), args=call.args[:1], kwargs={})
    return call
