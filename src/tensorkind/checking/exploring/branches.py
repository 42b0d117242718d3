"""Which branches no input took."""

from collections.abc import Iterable, Iterator

from tensorkind.checking.sides.protocol import Sample, Side
from tensorkind.errors import ModelError


def idle_branches(side: Side, samples: Iterable[Sample]) -> Iterator[str]:
    """Of those at the top of the graph. Only what their conditions need is run."""
    forks = [operator for operator in side.graph.operators if operator.kind == "if" and operator.inputs]
    if not (forks and side.cut):
        return
    missing = {operator.inputs[0]: {True, False} for operator in forks}
    with side.cut(list(missing), {}, {}) as run:
        for sample in samples:
            try:
                conditions = run(sample.feeds[side.position])
            except ModelError:  # that has been reported
                continue
            for name, values in conditions.items():
                missing[name].discard(bool(values.all()))
            if not any(missing.values()):
                return
    for operator in forks:
        for outcome in sorted(missing[operator.inputs[0]]):
            yield f"the {'then' if outcome else 'else'} branch of {operator.type} at {operator.outputs[0]}"
