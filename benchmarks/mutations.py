"""How often is the first fault that `check` reports the one that was planted?

    python benchmarks/mutations.py CORPUS [--sites N] [--only TEXT]

Each mutant is checked, with no flags, against the model that it was made from and against that model's twins in the
other format or precision. Thresholds were set on the calibration families alone.
"""

import argparse
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from mutants import KINDS, mutator

import tensorkind as tk
from tensorkind.checking.check import run_check
from tensorkind.checking.links import End
from tensorkind.checking.request import Request
from tensorkind.models.graph import Role

FAMILIES = {
    "calibration": [
        ("resnet8_f32.onnx", "resnet8_f32.tflite", "resnet8_int8.tflite", "resnet8_qdq.onnx"),
        ("keypoint.onnx", "keypoint.tflite"),
        ("dtln1.onnx", "dtln1.tflite", "dtln1_dynq.tflite"),
    ],
    "held out": [
        ("ultraface_slim.onnx", "ultraface_slim.tflite"),
        ("blazeface.onnx", "blazeface_fp16.tflite"),
        ("kws_f32.tflite", "kws_int8.tflite"),
        ("squeezenet_fp16.onnx",),
        ("mnist.onnx",),
        ("micro_speech.tflite",),
        ("conv_16x8.tflite",),
        ("ssd_postprocess.tflite",),
    ],
}


def changes_its_operator(path, mutant, samples):
    """Whether the mutant runs, and the changed operator's real values differ on the samples that `check` makes."""
    values = []
    for content, name in ((path, mutant.original_tensor), (mutant.content, mutant.tensor)):
        with tk.open(content, threads=1) as model, model.variant(model.graph.rewrite([name])) as program:
            names = [spec.name for spec in model.graph.inputs]
            feeds = [dict(zip(names, sample, strict=False)) for sample in samples]
            model.program.run(feeds[0])
            results = [result[name] for result in program.run_many(feeds)]
            encoding = End.of(model.graph, name, results[0]).encoding
            values.append(np.concatenate([encoding.real(result).ravel() for result in results]))
    return values[0].shape != values[1].shape or not np.array_equal(*values)


def products(group):
    return len(group.spans[1].having(Role.DOT, Role.DEPTHWISE))


def is_named(outcome, mutant, honest):
    """Whether the first fault holds the changed operator, and no more layers than the honest pair groups together.

    That is one, except where a single LSTM faces the matrix products of an unrolled one.
    """
    if not outcome.result.faults:
        return False
    group = outcome.inspection.groups[outcome.result.layers.index(outcome.result.faults[0])]
    is_inside = any(mutant.tensor in operator.outputs for operator in group.spans[1].operators)
    return is_inside and products(group) <= max(1, *map(products, honest.inspection.groups))


def trials(corpus, family, sites):
    for name in family:
        source = mutator(corpus / name)
        samples = [
            list(s.feeds[0].values()) for s in run_check(Request(corpus / name, corpus / name)).inspection.samples
        ]
        for kind in KINDS:
            order = random.Random(f"{name} {kind}").sample(range(source.sites), source.sites)
            found = 0
            for mutant in filter(None, (source.mutant(kind, site) for site in order)):
                try:
                    if not changes_its_operator(corpus / name, mutant, samples):
                        continue
                except tk.Error:
                    continue  # the runtime itself refuses it
                yield from ((reference, name, mutant) for reference in family)
                found += 1
                if found == sites:
                    break


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--sites", type=int, default=3, help="mutants for each model and kind")
    parser.add_argument("--only", default="", help="the families whose group or first model's name holds this")
    arguments = parser.parse_args()
    corpus = arguments.corpus / "models"
    named, total, failed = Counter(), Counter(), Counter()

    def run(trial):
        reference, _, mutant = trial
        try:
            return trial, run_check(Request(corpus / reference, mutant.content))
        except tk.Error as error:
            return trial, error

    verdicts = Counter()
    for group, families in FAMILIES.items():
        for family in (family for family in families if arguments.only in f"{group} {family[0]}"):
            honest = {
                (a, b): run_check(Request(corpus / a, None if a == b else corpus / b)) for a in family for b in family
            }
            verdicts.update(outcome.result.verdict.value for outcome in honest.values())
            for (reference, name, mutant), outcome in map(run, trials(corpus, family, arguments.sites)):
                is_error = isinstance(outcome, tk.Error)
                hit = not is_error and is_named(outcome, mutant, honest[reference, name])
                for key in ((group, mutant.kind), (group, "all")):
                    total[key] += 1
                    named[key] += hit
                    failed[key] += not is_error and not outcome.result.ok
                if not hit:
                    said = (
                        outcome
                        if is_error
                        else [
                            outcome.result.verdict.value,
                            *(f"{f.operators[:6]} {f.snr_db:.0f} dB" for f in outcome.result.faults[:2]),
                        ]
                    )
                    print(
                        f"missed: {mutant.kind}, {mutant.operator} {mutant.original_tensor[-24:]}",
                        f"in {name} against {reference}: {said}",
                        file=sys.stderr,
                    )

    groups = [group for group in FAMILIES if total[group, "all"]]
    print(
        "| Fault | " + " | ".join(f"Named first, {group}" for group in groups) + " |\n|---" + "|---" * len(groups) + "|"
    )
    for kind in (*KINDS, "all"):
        print(f"| {kind} | " + " | ".join(f"{named[g, kind]} of {total[g, kind]}" for g in groups) + " |")
    for group in groups:
        print(
            f"\n{group}: {named[group, 'all'] / total[group, 'all']:.1%} named first,",
            f"{failed[group, 'all'] / total[group, 'all']:.1%} exit 1",
        )
    print(f"\nHonest checks: {dict(verdicts)}")


if __name__ == "__main__":
    main()
