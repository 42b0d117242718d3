"""A `torch.nn.Module`. Its outputs come from calling it as it is, and its operators from a call under a tape."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch

from tensorkind.dtypes import SCALARS, DType, dtype
from tensorkind.errors import ModelError
from tensorkind.models.graph import Graph, Operator, Role, Source
from tensorkind.models.origins import is_users, source_line
from tensorkind.models.torch.asserts import guarded
from tensorkind.models.torch.graph import TorchGraph, graph_of
from tensorkind.models.torch.tape import Origin, Tape
from tensorkind.models.torch.tensors import to_array, to_tensor
from tensorkind.runtimes.hosted.function import own_array, returned_by, signature_of, specs_of
from tensorkind.runtimes.hosted.nesting import PASTS, Leaf
from tensorkind.runtimes.hosted.protocol import Hosted, Interface, Values, as_model_error
from tensorkind.runtimes.torch.caches import cache_of
from tensorkind.runtimes.torch.draws import DISTRIBUTIONS, FixedDraws
from tensorkind.runtimes.torch.state import Snapshot, evaluating, seeded

_SHOWN_MODULES = 3


class TorchModule(Hosted):
    def __init__(self, module: torch.nn.Module, label: str, method: Callable[..., Any] | None = None) -> None:
        """`method` is one of the module's own, to be called in its place."""
        self.module, self.label, self._target = module, label, method or module
        plain = getattr(module, "_orig_mod", module)
        self.signature = signature_of(method or plain.forward)
        self._paths = {id(each): path for path, each in plain.named_modules()}
        is_compiled = any(hasattr(m, "_orig_mod") or getattr(m, "_compiled_call_impl", None) for m in module.modules())
        self.kernels = "torch:compiled" if is_compiled else "torch"
        self.why_closed = f"{label} is compiled, so its inner tensors cannot be seen." if is_compiled else None
        tensors = list(self._named_tensors().values())
        self._own_device = tensors[0].device if tensors else None
        self._float = next((dtype(t.dtype) for t in tensors if t.is_floating_point() and t.itemsize > 1), None)
        self._written: dict[tuple[object, ...], torch.Tensor] = {}  # what calls change in place, as traces have shown
        self._has_fixed_draws = False
        self.notes = _training_notes(plain, label)

    @property
    def _device(self) -> torch.device:
        return self._own_device or self.example_device or torch.device("cpu")

    def element_type(self, offered: DType) -> DType:
        if offered.is_float:
            return self._float or offered
        return SCALARS["int64"] if offered.is_integer and offered.bits > 16 else offered

    def grouped(self, parameter: str, parts: Mapping[str, Any]) -> Any:
        config = next((each.config for each in self.module.modules() if hasattr(each, "config")), None)
        is_hub_model = parameter in PASTS and type(config).__module__.startswith("transformers")
        return cache_of(parts, config) if is_hub_model else super().grouped(parameter, parts)

    @contextmanager
    def limited_to(self, threads: int) -> Iterator[None]:
        """torch's threads spin while they wait for each other, which is slow on cores that they have to share."""
        usual = torch.get_num_threads()
        torch.set_num_threads(min(threads, usual))
        try:
            yield
        finally:
            torch.set_num_threads(usual)

    def as_it_runs(self, graph: Graph) -> Graph:
        if self._device.type != "cuda" or not torch.cuda.is_tf32_supported():
            return graph
        return graph.multiplying_in(SCALARS["float16"], _may_use_tf32)

    def with_fixed_draws(self, graph: Graph) -> Hosted | None:
        if self.why_closed or any(op.type not in DISTRIBUTIONS for op in graph.operators if op.role is Role.RANDOM):
            return None
        fixed = copy.copy(self)
        fixed._has_fixed_draws = True
        return fixed

    def run(self, interface: Interface, samples: Sequence[Values], *, keep_state: bool = False) -> list[Values]:
        results = []
        with self._borrowed() as snapshot:
            for fed in samples:
                with nullcontext() if keep_state else seeded(self._device):
                    results.append(_arrays(self._call(interface, self._tensors(fed), self._guard())))
                if not keep_state and len(results) < len(samples):
                    snapshot.restore()
        return results

    def trace(self, interface: Interface, fed: Values) -> TorchGraph:
        try:
            # Below autograd, operators such as `linear` arrive whole.
            return self._trace(interface, fed, torch._C._AutoDispatchBelowAutograd)
        except ModelError as error:
            if "grad" not in str(error):
                raise
            return self._trace(interface, fed, nullcontext)  # it takes gradients itself

    def _trace(self, interface: Interface, fed: Values, level: Callable[[], AbstractContextManager[Any]]) -> TorchGraph:
        with self._borrowed() as snapshot, ExitStack() as stack:

            def before_write(tensor: torch.Tensor) -> None:
                snapshot.protect(tensor)
                self._written[tensor.data_ptr(), tensor.shape, tensor.stride()] = tensor

            @contextmanager
            def recording() -> Iterator[None]:
                with level(), guarded(), tape:
                    yield

            if "torch._dynamo" in sys.modules:  # else nothing can have been compiled
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            inputs = self._tensors(fed)
            tape = Tape(inputs, self._named_tensors(), self._origin, before_write)
            results = self._call(interface, inputs, recording())
            arrays = _arrays(results)
            outputs = specs_of(arrays)
            tape.finish(
                {
                    leaf.name: leaf.value if isinstance(leaf.value, torch.Tensor) else to_tensor(arrays[leaf.name])
                    for leaf in results
                    if arrays[leaf.name].dtype != object
                }
            )
            has_state = snapshot.restore()
        return graph_of(
            tape,
            Source(self.label, "pt2", b"", interface.inputs, tuple(spec.name for spec in outputs)),
            outputs,
            can_rewrite=not self.why_closed,
            has_state=has_state,
            dispensable_outputs={leaf.name: leaf.field for leaf in results if leaf.is_dispensable},
            device=self._device,
            seeded=partial(seeded, self._device),
            retrace=partial(self.trace, interface) if tape.may_vary else None,
        )

    @contextmanager
    def _borrowed(self) -> Iterator[Snapshot]:
        with evaluating(self._device), as_model_error(self.label):
            snapshot = Snapshot(self.module, self._written.values())
            try:
                yield snapshot
            finally:
                snapshot.restore()

    def _guard(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.why_closed else guarded()

    def _tensors(self, fed: Values) -> dict[str, torch.Tensor]:
        """Copies, since the module may write to them."""
        return {name: to_tensor(values.copy(), self._device) for name, values in fed.items()}

    def _call(
        self, interface: Interface, inputs: Mapping[str, torch.Tensor], mode: AbstractContextManager[Any]
    ) -> list[Leaf]:
        with mode:
            args, kwargs = interface.arguments(inputs)
            with FixedDraws() if self._has_fixed_draws else nullcontext():
                returned = self._target(*args, **kwargs)
        return self._results(returned, inputs)

    def _results(self, returned: Any, inputs: Mapping[str, torch.Tensor]) -> list[Leaf]:
        return returned_by(self.label, returned, inputs)

    def _named_tensors(self) -> Mapping[str, torch.Tensor]:
        return dict(self.module.named_parameters()) | dict(self.module.named_buffers())

    def _origin(self) -> Origin:
        """Read from the stack, which needs no hooks on the module."""
        module = source = None
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not TorchModule._call.__code__ and (module is None or source is None):
            code = frame.f_code
            if source is None and is_users(code.co_filename):
                source = source_line(code.co_filename, frame.f_lineno)
            if module is None and code.co_varnames[:1] == ("self",) and code.co_name != "__torch_dispatch__":
                module = self._paths.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        return module or None, source


def _may_use_tf32(product: Operator) -> bool:
    """TF32 has the precision of float16. Convolutions and recurrent layers that cuDNN does not take are matmuls."""
    switches = [torch.backends.cuda.matmul]
    if product.kind.startswith("conv"):
        switches.append(torch.backends.cudnn.conv)
    if product.type in ("lstm", "gru", "rnn_tanh", "rnn_relu", "_cudnn_rnn"):
        switches.append(torch.backends.cudnn.rnn)
    return any(switch.fp32_precision == "tf32" for switch in switches)


def _arrays(results: Sequence[Leaf]) -> Values:
    return {
        leaf.name: to_array(leaf.value).copy() if isinstance(leaf.value, torch.Tensor) else own_array(leaf.value)
        for leaf in results
    }


def _training_notes(module: torch.nn.Module, label: str) -> tuple[str, ...]:
    paths = [path for path, each in module.named_modules() if getattr(each, "training", False)]
    if not paths:
        return ()
    outermost = [path for path in paths if path.rpartition(".")[0] not in paths]
    listed = ", ".join(outermost[:_SHOWN_MODULES]) + ", ..." * (len(outermost) > _SHOWN_MODULES)
    subject = label if "" in paths else f"Part of {label} ({listed})"
    return (f"{subject} is in training mode, in which dropout and batch normalisation act otherwise. Call .eval().",)
