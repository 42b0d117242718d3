"""How often does `check` fail a model with one planted fault, and name that fault first?

    python benchmarks/mutations.py MODELS [--set SET] [--corpus CORPUS] [--only TEXT] [--kind TEXT] [--sites N]
                                          [--runtime RUNTIME]

MODELS is the folder that builders/tflite_pairs.py and builders/transformer_pairs.py wrote. A mutant counts if it runs
and changes any real value that its operator writes on ordinary inputs. It is a hit if the check, with no flags, exits 1
and its first fault holds the changed operator, grouped with no more products than the honest pair needs there.
With --runtime the mutants run on that, and the references on their default; a model that it refuses is left out.
"""

import argparse
import multiprocessing
import random
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from mutants import KINDS, mutator

import tensorkind as tk
from tensorkind.models.graph import Role

# The same network in several formats or precisions. All of them belong to the development set.
CORPUS_FAMILIES = [
    ("resnet8_f32.onnx", "resnet8_f32.tflite", "resnet8_int8.tflite", "resnet8_qdq.onnx"),
    ("keypoint.onnx", "keypoint.tflite"),
    ("dtln1.onnx", "dtln1.tflite", "dtln1_dynq.tflite"),
    ("ultraface_slim.onnx", "ultraface_slim.tflite"),
    ("blazeface.onnx", "blazeface_fp16.tflite"),
    ("kws_f32.tflite", "kws_int8.tflite"),
    ("squeezenet_fp16.onnx",),
    ("mnist.onnx",),
    ("micro_speech.tflite",),
    ("conv_16x8.tflite",),
    ("ssd_postprocess.tflite",),
]
EXIT_1 = ("differ", "lossy")
NOISE_SAMPLES = 4
# These change an operator's values, yet are no faults by `check`'s own rules, so they are listed apart. A
# tiny epsilon moves values by less than a thousandth, which is `close`. Against a float model, a TFLite tensor with
# another zero point is only another calibration, which invented inputs cannot convict.
UNSCORED = ("wrong epsilon", "moved range")


@dataclass(frozen=True)
class Target:
    """A model to plant faults in, and those that its mutants are checked against."""

    name: str
    column: str  # of the table
    path: Path
    references: tuple[Path, ...]
    inputs: Path | None = None
    runtime: str | None = None

    def side(self, path):
        return f"{path}@{self.runtime}" if self.runtime else path


@dataclass(frozen=True)
class Trial:
    column: str
    kind: str
    exits_1: bool = False
    is_hit: bool = False


def built_targets(folder):
    for reference in sorted(folder.glob("*/float.*")):
        is_onnx, family = reference.suffix == ".onnx", reference.parent
        for path in sorted(family.glob(f"*{reference.suffix}")):
            if is_onnx or path != reference:
                column = f"{path.stem} {'transformer' if is_onnx else 'TFLite'}"
                yield Target(f"{family.name}/{path.name}", column, path, (reference,), family / "inputs.npz")


def corpus_targets(folder):
    for family in CORPUS_FAMILIES:
        paths = tuple(folder / name for name in family)
        yield from (Target(f"corpus/{path.name}", "corpus", path, paths) for path in paths)


def stored(values, spec):
    if spec.quantization:
        limits = np.iinfo(spec.dtype.numpy)
        values = np.rint(values / spec.quantization.scale + spec.quantization.zero_point).clip(limits.min, limits.max)
    return values.astype(spec.dtype.numpy)


def ordinary_inputs(target, specs):
    """The real inputs saved with a model. For the corpus: normal noise, or integers from their type's whole range."""
    if target.inputs:
        with np.load(target.inputs) as data:
            rows = zip(*data.values(), strict=True)
            return [[stored(value[None], spec) for value, spec in zip(row, specs, strict=True)] for row in rows]
    generator = np.random.default_rng(0)

    def noise(spec):
        shape, element = [size if isinstance(size, int) else 1 for size in spec.shape], spec.dtype.numpy
        if spec.dtype.is_integer:
            return generator.integers(np.iinfo(element).min, np.iinfo(element).max, shape, element, endpoint=True)
        return generator.standard_normal(shape).astype(element)

    return [[noise(spec) for spec in specs] for _ in range(NOISE_SAMPLES)]


def real_values(model, name, samples):
    """What a tensor holds on the samples, with its scale and zero point applied."""
    graph = model.graph
    feeds = [{spec.name: value for spec, value in zip(graph.inputs, sample, strict=False)} for sample in samples]
    with model.variant(graph.rewrite([name])) as program:
        values = np.stack([result[name] for result in program.run_many(feeds)])
    quantization = graph.specs[name].quantization if name in graph.specs else None
    if quantization and values.dtype.kind in "iu":
        return (values.astype(np.float64) - quantization.zero_point) * quantization.scale
    return values


def required(graph):
    return [spec for spec in graph.inputs if spec.required]


def counted_mutants(target, kind):
    """Those that run and change their operator's values, in a seeded order, each with its place and its graph."""
    source = mutator(target.path)
    with tk.open(target.path, threads=1) as original:
        samples = ordinary_inputs(target, required(original.graph))
        for site in random.Random(f"{target.name} {kind}").sample(range(source.sites), source.sites):
            mutant = source.mutant(kind, site)
            if mutant is None or mutant.original_tensor not in original.graph.activations:
                continue
            try:
                with tk.open(mutant.content, threads=1) as model:
                    model.run(dict(enumerate(samples[0])))
                    changed = real_values(model, mutant.tensor, samples)
                if target.runtime:
                    with tk.open(mutant.content, target.runtime, threads=1) as other:
                        other.run(dict(enumerate(samples[0])))
            except tk.Error:
                continue  # the runtime itself refuses it
            if not np.array_equal(real_values(original, mutant.original_tensor, samples), changed, equal_nan=True):
                yield site, mutant, model.graph


def group_of(layer, graph):
    """The tensors that a layer's operators write, and how many of those operators sum products."""
    operators, _ = graph.upstream([layer.candidate], layer.reads, follow=graph.activations.__contains__)
    products = sum(operator.role in (Role.DOT, Role.DEPTHWISE) for operator in operators)
    return {name for operator in operators for name in operator.outputs}, products


def check_honest(target):
    """For each reference: the verdict, and for each tensor the products in its group.

    That is one, except where, say, a single LSTM faces the matrix products of an unrolled one.
    """
    found = {}
    with tk.open(target.path, threads=1) as model:
        for reference in target.references:
            products = Counter()
            try:
                report = tk.check(reference, target.side(target.path))
            except tk.Error as error:
                found[reference] = f"error: {error}", products
                continue
            for written, count in (group_of(layer, model.graph) for layer in report.layers):
                products |= dict.fromkeys(written, count)
            found[reference] = str(report.verdict), products
    return found


def judge(target, reference, mutant, graph, honest_products):
    """Whether the check exits 1, whether it is a hit, and what it said."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, target.path.name)
            path.write_bytes(mutant.content)
            report = tk.check(reference, target.side(path))
    except tk.Error as error:
        return False, False, f"error: {error}"
    exits_1 = report.verdict in EXIT_1
    if not report.faults:
        return exits_1, False, f"{report.verdict}, no fault"
    first = report.faults[0]
    written, products = group_of(first, graph)
    is_inside = mutant.tensor in written
    is_narrow = products <= max(1, honest_products[mutant.original_tensor])
    place = "elsewhere" if not is_inside else "holds it" if is_narrow else f"holds it among {products} products"
    said = f"{report.verdict}, first {first.status} is {first.op} {first.candidate} ({place})"
    return exits_1, exits_1 and is_inside and is_narrow, said


def run_trials(arguments, target, kind, honest):
    trials = []
    for site, mutant, graph in islice(counted_mutants(target, kind), arguments.sites):
        for reference in target.references:
            if arguments.count:
                trials.append(Trial(target.column, kind))
                continue
            exits_1, is_hit, said = judge(target, reference, mutant, graph, honest[reference][1])
            trials.append(Trial(target.column, kind, exits_1, is_hit))
            if is_hit:
                continue
            line = f"missed: {kind}, {mutant.operator} {mutant.tensor} at {site} of {target.name}"
            line += f" against {reference.name}: {said}"
            if arguments.save:
                path = arguments.save / f"{target.name} {kind} {site}{target.path.suffix}".replace(" ", "-")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(mutant.content)
                line += f"; tensorkind check {reference} {target.side(path)}"
            print(line, flush=True)
    return trials


def print_table(trials, cell):
    columns = [*dict.fromkeys(trial.column for trial in trials), "all"]
    print("\n| Fault | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    scored = [kind for kind in KINDS if kind not in UNSCORED]
    for kind in (*scored, "all of these", *UNSCORED):
        if row := [trial for trial in trials if trial.kind in (scored if kind not in KINDS else [kind])]:
            cells = ([trial for trial in row if column in (trial.column, "all")] for column in columns)
            print(f"| {kind} | " + " | ".join(cell(each) if each else "" for each in cells) + " |")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--set", choices=("development", "held-out", "reserve"), default="development")
    parser.add_argument("--corpus", type=Path, help="adds the public models to the development set")
    parser.add_argument("--only", action="append", help="the models whose FAMILY/FILE holds this; may be repeated")
    parser.add_argument("--kind", action="append", help="the kinds of fault whose name holds this; may be repeated")
    parser.add_argument("--sites", type=int, default=5, help="mutants for each model and kind, at most")
    parser.add_argument("--save", type=Path, metavar="DIR", help="writes each missed mutant there")
    parser.add_argument("--count", action="store_true", help="only counts the mutants; nothing is checked")
    parser.add_argument("--runtime", help="what would follow the @, such as micro or openvino:f32")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.corpus and arguments.set != "development":
        parser.error("the corpus belongs to the development set")
    return arguments


def is_chosen(name, texts):
    return not texts or any(text in name for text in texts)


def is_loadable(target):
    try:
        tk.open(target.side(target.path)).close()
    except tk.Error as error:
        print(f"left out: {error}")
        return False
    return True


def main():
    arguments = parse_arguments()
    targets = list(built_targets(arguments.models / arguments.set))
    if arguments.corpus:
        targets += corpus_targets(arguments.corpus / "models")
    targets = [replace(each, runtime=arguments.runtime) for each in targets if is_chosen(each.name, arguments.only)]
    targets = list(filter(is_loadable, targets))
    kinds = [kind for kind in KINDS if is_chosen(kind, arguments.kind)]
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        honest = {} if arguments.count else dict(zip(targets, pool.map(check_honest, targets), strict=True))
        run = partial(pool.submit, run_trials, arguments)
        pending = [run(target, kind, honest.get(target)) for target in targets for kind in kinds]
        trials = [trial for each in pending for trial in each.result()]
    if not trials:
        raise SystemExit(f"No mutants: {len(targets)} models and {len(kinds)} kinds of fault were chosen.")
    if arguments.count:
        print_table(trials, lambda cell: str(len(cell)))
        return
    print_table(trials, lambda cell: f"{sum(trial.is_hit for trial in cell)} of {len(cell)}")
    scored = [trial for trial in trials if trial.kind not in UNSCORED] or trials
    hits, failures = (np.mean([getattr(trial, name) for trial in scored]) for name in ("is_hit", "exits_1"))
    print(f"\n{arguments.set}: {hits:.1%} exit 1 and are named first; {failures:.1%} exit 1\n\nHonest pairs:")
    for target, found in honest.items():
        print(f"  {target.name}: " + ", ".join(f"{verdict} with {path.name}" for path, (verdict, _) in found.items()))


if __name__ == "__main__":
    main()
