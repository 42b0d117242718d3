"""Which branches no input took."""

from collections.abc import Iterable, Iterator

from tensorkind.checking.inputs.dataset import Dataset
from tensorkind.checking.sides.protocol import Side
from tensorkind.errors import ModelError


def idle_branches(side: Side, datasets: Iterable[Dataset]) -> Iterator[str]:
    """Of those at the top of the graph. Only what their conditions need is run."""
    forks = [operator for operator in side.graph.operators if operator.kind == "if" and operator.inputs]
    if not (forks and side.cut):
        return
    missing = {operator.inputs[0]: {True, False} for operator in forks}
    with side.cut(list(missing), {}, {}) as run:
        for sample in (sample for dataset in datasets for sample in dataset.samples(range(dataset.count))):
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
