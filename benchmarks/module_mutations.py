"""How often does `check` name the PyTorch module that was changed before an export to ExecuTorch or OpenVINO?

    python benchmarks/module_mutations.py FOLDER [--set SET] [--form TEXT] [--sites N] [--build] [--gpu]

One module of a network is changed, and the network is exported by the runtime's own tools into FOLDER, where it is
kept. It is then checked, with no flags, against the unchanged module. A mutant counts if the change moves that module's
values. It is a hit if the check exits 1 and its first fault is named after that module, or after the layer that it is
fused with. Where the unchanged network's export fails too, that is printed, and its faults are passed over.
The int8 forms need torchao and NNCF. With --gpu nothing is exported: the changed network runs on the GPU, in TF32.
"""

import argparse
import copy
import random
import warnings
from pathlib import Path

import torch
from builders.edge_networks import SETS, Fused, built
from edge_exports import to_executorch, to_openvino
from mutations import EXIT_1, Trial, is_chosen, print_table
from torch import nn

import tensorkind as tk

SWAPS = {
    "activation swapped": {
        **dict.fromkeys((nn.LeakyReLU, nn.Hardswish, nn.GELU, nn.Sigmoid), nn.ReLU),
        nn.ReLU: nn.LeakyReLU,
        nn.ReLU6: nn.Hardtanh,
        nn.Tanh: nn.Hardtanh,
    },
    "pool swapped": {nn.MaxPool2d: lambda: nn.AvgPool2d(2), nn.AvgPool2d: lambda: nn.MaxPool2d(2)},
    "wrong axis": {nn.Softmax: lambda: nn.Softmax(-2)},
}
SWAPS["activation dropped"] = dict.fromkeys(SWAPS["activation swapped"], nn.Identity)
EDITS = {
    "bias dropped": ("bias", 1, torch.zeros_like),
    "bias doubled": ("bias", 1, lambda bias: 2 * bias),
    "kernel transposed": ("weight", 4, lambda weight: weight.transpose(2, 3)),
    "kernel shifted": ("weight", 4, lambda weight: weight.roll(1, 3)),
    "channels reversed": ("weight", 2, lambda weight: weight.flip(0)),
    "weights 5% off": ("weight", 2, lambda weight: 1.05 * weight),
}
KINDS = (*EDITS, "padding shifted", *SWAPS)


def changed(module, kind):
    """None where the fault does not apply."""
    if kind in SWAPS:
        return SWAPS[kind][type(module)]() if type(module) in SWAPS[kind] else None
    module = copy.deepcopy(module)
    if kind == "padding shifted":
        if not isinstance(module, nn.Conv2d):
            return None
        shift, module.padding = 2 * module.padding[0], (0, 0)
        return nn.Sequential(nn.ZeroPad2d((shift, 0, shift, 0)), module)
    name, least_rank, edit = EDITS[kind]
    values = getattr(module, name, None)
    if values is None or values.ndim < least_rank:
        return None
    values.data = edit(values.data).contiguous()
    return module


def mutants(network, sample, kind, count):
    """At seeded places: each one's path, the paths by which a report may name it, and the changed network."""
    seen = {}
    leaves = [(path, each) for path, each in network.named_modules() if not list(each.children())]
    hooks = [each.register_forward_hook(lambda m, x, y: seen.update({m: (x[0], y)})) for _, each in leaves]
    network(sample)
    for hook in hooks:
        hook.remove()
    for path, module in random.Random(kind).sample(leaves, len(leaves)):
        other = changed(module, kind)
        if count and other is not None and not torch.equal(other(seen[module][0]), seen[module][1]):
            mutant, parent = copy.deepcopy(network), network.get_submodule(owner := path.rpartition(".")[0])
            mutant.set_submodule(path, other)
            count -= 1
            yield path, {f"{owner}.{n}" for n in range(len(parent))} if isinstance(parent, Fused) else {path}, mutant


FORMS = ("portable.pte", "xnnpack.pte", "xnnpack-int8.pte", "float16.xml", "nncf-int8.xml")
GPU_FORM = "tf32"


def exported(network, samples, form, stem):
    if form == GPU_FORM:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        return copy.deepcopy(network).cuda()
    path = stem.with_name(f"{stem.name} {form}".replace(" ", "-"))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        (to_openvino if form.endswith(".xml") else to_executorch)(network, samples, form, path)
    return path


def checked(network, export, samples):
    """The verdict, and the faults. A module declares no inputs, so it is given one."""
    try:
        report = tk.check(network, export, inputs=(samples[0],) if isinstance(export, nn.Module) else None)
    except tk.Error as error:
        return f"error: {error}", ()
    return str(report.verdict), report.faults


def trials_of(make, form, arguments):
    (network, samples), folder = built(make), arguments.folder / make.__name__
    honest = exported(network, samples, form, folder / "honest")
    if not arguments.build:
        verdict, faults = checked(network, honest, samples)
        known = {fault.module for fault in faults if verdict in EXIT_1}
        print(f"honest: {make.__name__} {form}: {verdict}", *(f"at {module}" for module in known), flush=True)
    for kind in KINDS:
        for site, names, mutant in mutants(network, samples[0], kind, arguments.sites):
            export = exported(mutant, samples, form, folder / f"{kind} {site}")
            if arguments.build:
                continue
            verdict, faults = checked(network, export, samples)
            first = next((fault for fault in faults if fault.module not in known - names), None)
            is_hit = verdict in EXIT_1 and first is not None and first.module in names
            if not is_hit:
                named = first and (first.op, first.module)
                print(f"missed: {make.__name__} {form}, {kind} at {site}: {verdict}, first {named}", flush=True)
            yield Trial(form, kind, verdict in EXIT_1, is_hit)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--set", choices=SETS, default="development")
    parser.add_argument("--form", action="append", help=f"those of {', '.join(FORMS)} that hold this; may be repeated")
    parser.add_argument("--sites", type=int, default=2, help="mutants for each network and kind, at most")
    parser.add_argument("--build", action="store_true", help="only exports; nothing is checked")
    parser.add_argument("--gpu", action="store_true", help="needs an NVIDIA GPU")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    forms = [GPU_FORM] if arguments.gpu else [form for form in FORMS if is_chosen(form, arguments.form)]
    trials = [trial for form in forms for make in SETS[arguments.set] for trial in trials_of(make, form, arguments)]
    if trials:
        print_table(trials, lambda cell: f"{sum(trial.is_hit for trial in cell)} of {len(cell)}")
        print(f"\n{sum(trial.exits_1 for trial in trials)} of {len(trials)} exit 1")


if __name__ == "__main__":
    main()
