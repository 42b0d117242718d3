"""Runs one side a window of operators at a time. Each window is fed what the earlier ones wrote."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from tensorkind.checking.sides.protocol import Sample, Side, Values
from tensorkind.checking.sketch import Glimpse
from tensorkind.dtypes import TensorSpec, dtype
from tensorkind.models.graph import Graph, Operator, Role

# A window's tensors, and its weights, exist several times over on their way through two runtimes.
WINDOW_BYTES = 1 << 25
_MOST_ITEMS = 1024  # runtimes load and run a model in more than linear time of its inputs and outputs
_WEIGHTS_PER_TENSOR_BYTE = 4  # weights are mostly read in place, and each load has a cost of its own
# Until a tensor is computed its size is a guess: a first layer widens its input, and a later one may double it.
_FIRST_GROWTH, _LATER_GROWTH, _LEAST_GUESS = 16, 2, 1 << 16


def in_windows[Item](items: Iterable[Item], size: Callable[[Item], float]) -> Iterator[list[Item]]:
    """Consecutive items that fit a window together. One that fits none has one to itself."""
    window: list[Item] = []
    total = 0.0
    for item in items:
        total += (own := size(item))
        if window and (total > WINDOW_BYTES or len(window) == _MOST_ITEMS):
            yield window
            window, total = [], own
        window.append(item)
    if window:
        yield window


def is_about_a_window(size: float) -> bool:
    """For a window's tensors together with those that it reads, of which an operator seldom has more than two."""
    return size <= 3 * WINDOW_BYTES


def are_light(load: float) -> bool:
    """Whether weights of this `weight_load` take no more than a window even if they are copied."""
    return load * _WEIGHTS_PER_TENSOR_BYTE <= WINDOW_BYTES


def weight_load(graph: Graph, operators: Iterable[Operator]) -> float:
    """How much of a window these operators' weights take up."""
    return graph.weight_bytes(operators) / _WEIGHTS_PER_TENSOR_BYTE


class Route:
    """Which of a graph's observable tensors each is computed from."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        order = sorted(graph.observable, key=lambda n: graph.producers[n].index if n in graph.producers else -1)
        self.places = {name: place for place, name in enumerate(order)}
        self.needs: dict[str, Sequence[str]] = {}
        self.loads: dict[str, float] = {}
        for name in order:
            operators, self.needs[name] = graph.upstream([name], self.places)
            self.loads[name] = weight_load(graph, operators)
        self._sized_by_values: set[str] = set()
        for operator in graph.operators:
            if operator.role is Role.DISCRETE or not self._sized_by_values.isdisjoint(operator.inputs):
                self._sized_by_values.update(operator.outputs)

    def behind(self, names: Iterable[str], known: Collection[str] = ()) -> list[str]:
        """These and all that they need, short of the known ones, in execution order."""
        found: set[str] = set()
        pending = list(names)
        while pending:
            if (name := pending.pop()) in self.places and name not in found and name not in known:
                found.add(name)
                pending += self.needs[name]
        return sorted(found, key=self.places.__getitem__)

    def cuts(self, examples: Glimpse) -> dict[str, TensorSpec]:
        """The inputs that a variant needs in order to be fed such tensors. A sequence cannot be one."""
        graph = self.graph
        return {
            name: TensorSpec(dtype(v.dtype), (None,) * len(v.shape) if name in self._sized_by_values else v.shape)
            for name, v in examples.items()
            if name in graph.producers and not ((declared := graph.specs.get(name)) and declared.container)
        }


class Walk:
    """Computes tensors on demand, and holds only those that are still to be taken or read."""

    def __init__(self, side: Side, route: Route, samples: Sequence[Sample], wanted: Iterable[str]) -> None:
        """`wanted` names each tensor as often as it will be taken."""
        self.side, self.route, self.samples = side, route, samples
        self._held: list[Values] = [{} for _ in samples]
        self._done: set[str] = set()
        self._waiting = Counter(iter(wanted))
        for name in route.behind(self._waiting):
            self._waiting.update(route.needs[name])

    def narrow(self, count: int) -> None:
        """Goes on with only the first samples."""
        self.samples, self._held = self.samples[:count], self._held[:count]

    def take(self, names: Collection[str], replaced: Sequence[Values] = ()) -> list[Values]:
        """For each sample. Whatever is computed for them reads the `replaced` tensors in place of the side's own."""
        route, position = self.route, self.side.position
        for step in in_windows(route.behind(names, self._done), route.loads.__getitem__):
            self._done.update(step)
            for name in step:
                self._waiting.subtract(route.needs[name])
            if outputs := [name for name in step if self._waiting[name] > 0]:
                self._compute(outputs, replaced or [{}] * len(self.samples))
            self._forget()
        everything = (sample.feeds[position] | held for sample, held in zip(self.samples, self._held, strict=True))
        taken = [{name: values[name] for name in names if name in values} for values in everything]
        self._waiting.subtract(names)
        self._forget()
        return taken

    def _compute(self, outputs: Sequence[str], replaced: Sequence[Values]) -> None:
        side, fed = self.side, [held | other for held, other in zip(self._held, replaced, strict=True)]
        assert side.cut
        with side.cut(outputs, self.route.cuts(fed[0]), {}) as run:
            for sample, values, held in zip(self.samples, fed, self._held, strict=True):
                held |= run(sample.feeds[side.position] | values)

    def _forget(self) -> None:
        self._held = [{name: v for name, v in held.items() if self._waiting[name] > 0} for held in self._held]


def every_tensor(walk: Walk) -> Iterator[list[Values]]:
    """In windows that adapt to the sizes met. Each is emptied when the next one is asked for."""
    route, pending = walk.route, list(walk.route.places)
    guess = max(_FIRST_GROWTH * sum(v.nbytes for v in walk.samples[0].feeds[walk.side.position].values()), _LEAST_GUESS)

    def size(name: str) -> float:
        spec = route.graph.specs.get(name)
        own = spec.dtype.nbytes(spec.size) if spec and spec.size and spec.dtype.bits else guess
        return route.loads[name] + own * len(walk.samples)

    while pending:
        names = next(in_windows(pending, size))
        del pending[: len(names)]
        window = walk.take(names)
        guess = max(_LATER_GROWTH * sum(v.nbytes for v in window[0].values()) // len(names), guess // _LATER_GROWTH)
        yield window
        window.clear()
