"""Checks exports against the PyTorch and Keras models that they came from.

    python benchmarks/frameworks.py honest MODELS [NETWORK...]   each export passes with no options
    python benchmarks/frameworks.py faults MODELS [NETWORK...]   how often a planted fault is named by its module
    python benchmarks/frameworks.py speed MODELS [NETWORK...]    against torch's own verifier

MODELS is the folder that builders/torch_exports.py and builders/keras_exports.py wrote. A mutant keeps no metadata,
and no names but those of its inputs. It is a hit if the check exits 1, and its first fault names a module that the
untouched export lists for the changed operator.
"""

import argparse
import ast
import random
import re
import sys
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import onnx
from mutants import KINDS, TfliteMutator, mutator
from mutations import EXIT_1, UNSCORED, is_chosen, real_values
from timing import describe_machine, markdown_table

import tensorkind as tk
from tensorkind.models.tflite.parser import read_tflite_model

sys.path.insert(0, str(Path(__file__).parent / "builders"))
QUANTIZED = ("wrong zero point", "scales shuffled")  # no export here has scales
# The types of operator that a kind of fault can be planted in, by a word in its name.
PRODUCTS = "conv|gemm|matmul|fully"
TYPES = {
    "bias": f"{PRODUCTS}|add|norm",
    "kernel": "conv",
    "padding": "conv|pool|pad",
    "activation": "relu|sigmoid|logistic|tanh|clip|gelu|conv|fully|add",
    "pool": "pool|mean",
    "axis": "softmax",
    "wrong transpose": "transpose",
    "scale": "^mul",
}


def original(folder):
    """The model, and example inputs if its exports cannot be fed noise."""
    if (folder / "model.keras").exists():
        return folder / "model.keras", None
    from torch_networks import network

    model, arguments = network(folder.name)
    return model, [value.numpy() for value in arguments.values()]


def counted_mutants(path, kind, example, sites):
    """Those that run and change their operator's values."""
    source = mutator(path)
    with tk.open(path, threads=1) as untouched:
        noise = np.random.default_rng(0)
        example = example or [noise.uniform(0, 3, spec.shape).astype(spec.dtype.numpy) for spec in untouched.inputs]
        names = [spec.name for spec in untouched.graph.inputs]
        fed = dict(zip(sorted(names) if path.suffix == ".tflite" else names, example, strict=True))
        fed = {spec.name: fed[spec.name].astype(spec.dtype.numpy) for spec in untouched.graph.inputs}
        for site in sites:
            try:
                mutant = source.mutant(kind, site)
            except IndexError:  # the padding of a convolution in one dimension
                continue
            if mutant is None or mutant.original_tensor not in untouched.graph.activations:
                continue
            mutant = replace(mutant, content=with_input_names(mutant.content, source))
            try:
                with tk.open(mutant.content, threads=1) as model:
                    model.run(fed)
                    changed = real_values(model, mutant.tensor, [[fed[spec.name] for spec in model.inputs]])
            except tk.Error:
                continue  # the runtime itself refuses it
            if not np.array_equal(real_values(untouched, mutant.original_tensor, [[fed[n] for n in names]]), changed):
                yield site, mutant


def with_input_names(content, source):
    """They say which argument each input is."""
    if isinstance(source, TfliteMutator):
        model, names = read_tflite_model(content), read_tflite_model(source.content).tree.subgraphs[0].tensors
        for index in model.tree.subgraphs[0].inputs:
            model.tree.subgraphs[0].tensors[index].name = names[index].name
        return model.serialize(model.tree)
    model = onnx.load_from_string(content)
    names = {new.name: old.name for new, old in zip(model.graph.input, source.original.graph.input, strict=True)}
    for each in (*model.graph.input, *model.graph.value_info):
        each.name = names.get(each.name, each.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return model.SerializeToString()


def sites_for(path, kind, listed, seed):
    """In a seeded order: the operators whose module the export knows. Copying a model for each takes long."""
    types = next((found for word, found in TYPES.items() if word in kind), PRODUCTS)
    sites = [site for site, (name, modules) in enumerate(listed.values()) if modules and re.search(types, name, re.I)]
    return random.Random(f"{path.parent.name} {path.name} {kind} {seed}").sample(sites, len(sites))


def exports(folder, only):
    return [path for path in sorted(folder.iterdir()) if path.suffix != ".keras" and is_chosen(path.name, only)]


def honest(folders, options):
    rows = []
    for folder in folders:
        model, _ = original(folder)
        for path in exports(folder, options.only):
            report = tk.check(model, path)
            judged = f"{report.candidate.operators_judged} of {report.candidate.operators}"
            rows.append([folder.name, path.name, report.verdict, judged])
            print(*rows[-1], file=sys.stderr)
    print(markdown_table(["Network", "Export", "Verdict", "Operators judged"], rows))


def listed_modules(path):
    """By what each operator writes: its type, and the paths of the modules that the export says it came from."""
    if path.suffix == ".tflite":
        with tk.open(path) as model:
            return {op.outputs[0]: (op.type, tflite_modules(op.outputs[0])) for op in model.graph.operators}
    found = {}
    for node in onnx.load(path).graph.node:
        scopes = next((each.value for each in node.metadata_props if each.key.endswith("name_scopes")), None)
        paths = [ast.literal_eval(scopes)[-2]] if scopes else [node.name.rpartition("/")[0]]
        paths += [name.removesuffix(".weight") for name in node.input[1:2] if node.op_type == "Conv"]
        # TorchScript's exporter repeats names, as in /layer1/layer1.0.
        paths = [re.sub(r"/([^/]+)/\1\.", r"/\1.", each).replace("/", ".") for each in paths]
        found[node.output[0]] = node.op_type, [each.strip(".").split(".")[1:] for each in paths]
    return found


def tflite_modules(name):
    if name.startswith("__main__"):
        scopes = (scope.split("/")[2:] for scope in name.split(";") if "/" in scope)
        return [[step.rpartition(".")[2].partition("_")[2] for step in scope] for scope in scopes]
    return [scope.split("/")[1:-1] for scope in name.split(";") if "/" in scope]


def is_named(module, listed, path, model):
    """litert-torch leaves out lists of modules, TorchScript outer ones that are not called, and TensorFlow adds."""
    steps = module.split(".") if module else []
    if path.name == "converted.tflite":
        return bool(module) and any(f"{'.'.join(each)}.".startswith(f"{module}.") for each in listed)
    if path.name == "torchscript.onnx":
        return any(steps[-len(each) :] == each for each in listed)
    if path.suffix == ".tflite":
        kinds = [type(model.get_submodule(".".join(steps[: end + 1]))).__name__ for end in range(len(steps))]
        steps = [step for step, kind in zip(steps, kinds, strict=True) if kind != "ModuleList"]
    return steps in listed


def faults(folders, options):
    rows = []
    for folder in folders:
        model, example = original(folder)
        for path in exports(folder, options.only):
            listed = listed_modules(path)
            kinds = [kind for kind in KINDS if kind not in (*UNSCORED, *QUANTIZED) and is_chosen(kind, options.kind)]
            trials = []
            for kind in kinds:
                mutants = counted_mutants(path, kind, example, sites_for(path, kind, listed, options.seed))
                for site, mutant in islice(mutants, options.sites):
                    _, truth = listed[mutant.original_tensor]
                    try:
                        report = tk.check(model, mutant.content)
                        first = report.faults[0] if report.faults else None
                        fails, said = (
                            report.verdict in EXIT_1,
                            f"{report.verdict}, {first and (first.op, first.module)}",
                        )
                    except tk.Error as error:
                        fails, first, said = False, None, f"error: {error}"
                    trials.append((fails, bool(fails and first and is_named(first.module, truth, path, model))))
                    if not trials[-1][1]:
                        print(f"missed: {kind}, {mutant.operator} at {site} of {path} in {truth}: {said}")
                        if options.save:
                            name = f"{folder.name} {kind} {site} {path.name}".replace(" ", "-")
                            (options.save / name).write_bytes(mutant.content)
            rows.append([folder.name, path.name, len(trials), *(sum(each[at] for each in trials) for at in (0, 1))])
            print(*rows[-1], file=sys.stderr, flush=True)
    rows.append(["all", "", *(sum(row[at] for row in rows) for at in (2, 3, 4))])
    print(
        markdown_table(["Network", "Export", "Faults", "Exit 1", "Named by module"], [list(map(str, r)) for r in rows])
    )


def speed(folders, options):
    """Both start from a finished export in a process that has imported torch. Each call is the first of its kind."""
    from torch.onnx.verification import verify_onnx_program
    from torch_exports import to_onnx
    from torch_networks import network

    rows = []
    for folder in folders:
        model, arguments = network(folder.name)
        with tempfile.TemporaryDirectory() as scratch:
            program = to_onnx(model, arguments, path := Path(scratch, "model.onnx"), dynamo=True)
            start = time.perf_counter()
            verdict = tk.check(model, path).verdict
            middle = time.perf_counter()
            print(f"{folder.name}: {verdict} in {middle - start:.1f} s", file=sys.stderr)
            verify_onnx_program(program, compare_intermediates=True)
            ours, theirs = middle - start, time.perf_counter() - middle
        rows.append([folder.name, f"{ours:.1f} s", f"{theirs:.1f} s", f"{theirs / ours:.1f}"])
        print(*rows[-1], file=sys.stderr)
    print(describe_machine(), markdown_table(["Network", "tensorkind", "verify_onnx_program", "Ratio"], rows), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    jobs = {job.__name__: job for job in (honest, faults, speed)}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("models", type=Path)
    parser.add_argument("networks", nargs="*", help="by default, all in MODELS")
    parser.add_argument("--only", action="append", help="the exports whose file name holds this; may be repeated")
    parser.add_argument("--kind", action="append", help="the kinds of fault whose name holds this; may be repeated")
    parser.add_argument("--sites", type=int, default=2, help="mutants for each export and kind, at most")
    parser.add_argument("--seed", type=int, default=0, help="chooses the sites")
    parser.add_argument("--save", type=Path, metavar="DIR", help="writes each missed mutant there")
    options = parser.parse_args()
    folders = [options.models / name for name in options.networks] or sorted(options.models.iterdir())
    jobs[options.job](folders, options)


if __name__ == "__main__":
    main()
