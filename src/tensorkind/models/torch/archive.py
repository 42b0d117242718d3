"""Reads a .pt2 file without running any code from it.

`torch.export.load` unpickles parts of the archive, evaluates its formulas and compiles its names into Python source.
Here the graph is plain data, the weights are raw bytes, and the only things called are PyTorch's tensor operators.
"""

import json
import math
import operator
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from tensorkind.errors import Error, FileError
from tensorkind.models.calls import Call, Ref, flattened
from tensorkind.models.origins import source_in
from tensorkind.models.torch.control import CONTROL
from tensorkind.models.torch.programs import Body, Program, declared_inputs, module_in

Json = Any
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64"}
_TYPES |= {10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn"}
_TYPES |= {30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32"}
_TYPES |= {35: "uint64"}
_MEMORY_FORMATS = (None, torch.contiguous_format, torch.channels_last, torch.channels_last_3d, torch.preserve_format)
_LAYOUTS = {1: torch.sparse_coo, 2: torch.sparse_csr, 7: torch.strided}
# The libraries of tensor operators, each with the module that registers it.
_LIBRARIES = {
    "aten": "torch",
    "prims": "torch",
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchao": "torchao",
    "torchvision": "torchvision",
}
_MOST_EXPANDED_BYTES = 1 << 28  # a stride of 0 makes a large tensor of a few bytes, and buffers get copied
_WITH_EFFECTS = ("from_file", "_print")
_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ lshift rshift"
_SYMBOLIC = "not int float ite max min sqrt"
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in _SYMBOLIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
}


class ModelOutput(dict[str, Any]):
    """Stands for Hugging Face's class of that name."""


class _RefusedError(Exception):
    pass


def read_archive(path: Path, label: str) -> Program:
    try:
        with zipfile.ZipFile(path) as archive:
            return _program(archive)
    except _RefusedError as refusal:
        raise FileError(f"{label} {refusal}") from None
    except (
        zipfile.BadZipFile,
        OSError,
        ArithmeticError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RuntimeError,
        Error,
    ) as error:
        raise FileError(f"{label}: not a .pt2 file, or a damaged one ({type(error).__name__}: {error}).") from None


def _program(archive: zipfile.ZipFile) -> Program:
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
        raise _RefusedError("is compressed, as no file from torch.export.save is. Save it again.")
    models = [found[1] for name in entries if (found := re.fullmatch(r"models/([^/]+)\.json", name))]
    if len(models) != 1 or f"data/weights/{models[0]}_weights_config.json" not in entries:
        raise _RefusedError(
            "does not hold one exported program with plain weights. Compiled packages and the pickles of older "
            "releases can run code, so they are not loaded; save the program again with a current torch.export.save."
        )

    def read(name: str) -> bytes:
        return archive.read(entries[name])

    stored = {**dict(_tensors(read, "weights", models[0])), **dict(_tensors(read, "constants", models[0]))}
    module = json.loads(read(f"models/{models[0]}.json"))["graph_module"]
    body, described = _body(module["graph"]), module["graph"]["tensor_values"]
    inputs, fixed, paths = {}, {}, {}
    for name, spec in zip(body.parameters, module["signature"]["input_specs"], strict=True):
        ((kind, fields),) = spec.items()
        if f"{kind}_name" in fields:
            fixed[name], paths[name] = stored[fields[f"{kind}_name"]], fields[f"{kind}_name"]
        elif kind == "user_input" and name in described:
            inputs[name] = _type(described[name]["dtype"]), list(map(_size, described[name]["sizes"]))
        elif kind == "user_input" and not name.startswith("#"):
            raise _RefusedError(f"takes the free number {name!r}; only tensors can be fed.")
        else:
            fixed[name] = None  # the graph holds its value
    outputs = list(enumerate(module["signature"]["output_specs"]))
    holders = {path: name for name, path in paths.items()}
    tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1]
    return Program(
        body,
        declared_inputs(inputs),
        fixed,
        paths,
        [place for place, spec in outputs if "user_output" in spec],
        {place: holders[found["buffer_name"]] for place, spec in outputs if (found := spec.get("buffer_mutation"))},
        lambda results: _nested(tree, iter(results), module.get("treespec_namedtuple_fields", {})),
    )


def _tensors(read: Callable[[str], bytes], kind: str, model: str) -> Iterator[tuple[str, torch.Tensor]]:
    memories: dict[str, torch.Tensor] = {}  # tied weights share one
    for name, entry in json.loads(read(f"data/{kind}/{model}_{kind}_config.json"))["config"].items():
        if entry["use_pickle"]:
            raise _RefusedError(
                f"holds {name!r} as a pickle, which can run code. If you trust the file, load it yourself with "
                "torch.export.load and check the result, from Python or as script.py:NAME."
            )
        meta, file = entry["tensor_meta"], entry["path_name"]
        if file not in memories:
            data = bytearray(read(f"data/{kind}/{file}"))
            memories[file] = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
        sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
        tensor = memories[file].view(_type(meta["dtype"])).as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        if tensor.nbytes > max(memories[file].nbytes, _MOST_EXPANDED_BYTES):
            raise _RefusedError(
                f"expands {name!r} from {memories[file].nbytes} bytes to {tensor.nbytes}, past the limit."
            )
        yield name, torch.nn.Parameter(tensor, requires_grad=False) if entry["is_param"] else tensor


def _type(code: int) -> Any:
    return getattr(torch, _TYPES[code])


def _size(size: Json) -> int | tuple[str, int]:
    """A formula is spelt as SymPy would build it, such as Add(Symbol('s0'), Symbol('s1')). It is never evaluated."""
    if "as_int" in size:
        return int(size["as_int"])
    text = size["as_expr"]["expr_str"]
    is_sum = set(re.findall(r"(\w+)\(", text)) <= {"Add", "Symbol"}
    symbols = (" + " if is_sum else " ? ").join(re.findall(r"Symbol\('(\w+)'", text))
    return symbols if is_sum else f"({symbols})", int(size["as_expr"]["hint"]["as_int"])


def _body(graph: Json) -> Body:
    calls = []
    for node in graph["nodes"]:
        given = [(each.get("kind") == 2, each["name"], _value(each["arg"])) for each in node["inputs"]]
        results = [item if isinstance(item, Ref) else None for item in flattened(list(map(_value, node["outputs"])))]
        metadata = node["metadata"]
        stack = re.findall(r"(?:^|;)[^,]*,([^,]*),", metadata.get("nn_module_stack", ""))
        calls.append(
            Call(
                _target(node["target"]),
                [value for is_keyword, _, value in given if not is_keyword],
                {name: value for is_keyword, name, value in given if is_keyword},
                results,
                module_in(stack),
                source_in(metadata.get("stack_trace", "")),
            )
        )
    parameters = [getattr(_value(each), "name", f"#{place}") for place, each in enumerate(graph["inputs"])]
    return Body(parameters, calls, list(map(_value, graph["outputs"])))


def _target(name: str) -> Any:
    if found := _ON_SIZES.get(name) or CONTROL.get(name.removeprefix("torch.ops.higher_order.")):
        return found
    parts = re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)\.(\w+)", name)
    if parts and parts[1] in _LIBRARIES and parts[2] not in _WITH_EFFECTS:
        with suppress(ImportError, AttributeError):
            import_module(_LIBRARIES[parts[1]])
            target = operator.attrgetter(".".join(parts.groups()))(torch.ops)
            # TorchScript's own functions, such as the one that saves a file, have no kernels.
            if isinstance(target, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(target.name()):
                return target
    raise _RefusedError(
        f"calls {name[:100]!r}, which is no tensor operator of PyTorch's. If you trust the file, load it yourself with "
        "torch.export.load and check the result, from Python or as script.py:NAME."
    )


def _each(read: Callable[[Json], Any]) -> Callable[[Json], Any]:
    return lambda items: list(map(read, items))


def _value(argument: Json) -> Any:
    ((kind, content),) = argument.items()
    if kind not in _READERS:
        raise _RefusedError(f"passes an operator a value of the kind {kind[:100]!r}, which cannot be read safely.")
    return _READERS[kind](content)


def _tensor(content: Json) -> Ref:
    return Ref(str(content["name"]))


_READERS: dict[str, Callable[[Json], Any]] = {
    **{f"as_{name}": read for name, read in (("int", int), ("float", float), ("bool", bool), ("string", str))},
    **{f"as_{name}s": _each(read) for name, read in (("int", int), ("float", float), ("bool", bool), ("string", str))},
    **dict.fromkeys(("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor"), _value),
    **dict.fromkeys(("as_sym_ints", "as_sym_floats", "as_sym_bools", "as_optional_tensors"), _each(_value)),
    "as_none": lambda _: None,
    "as_name": lambda name: Ref(str(name)),
    "as_tensor": _tensor,
    "as_tensors": _each(_tensor),
    "as_nested_tensors": _each(_each(_tensor)),
    "as_int_lists": _each(_each(int)),
    "as_float_lists": _each(_each(float)),
    "as_complex": lambda content: complex(float(content["real"]), float(content["imag"])),
    "as_scalar_type": _type,
    "as_memory_format": _MEMORY_FORMATS.__getitem__,
    "as_layout": _LAYOUTS.__getitem__,
    "as_device": lambda _: torch.device("cpu"),
    "as_graph": lambda content: _body(content["graph"]),
}


def _nested(tree: Json, results: Iterator[Any], fields: Mapping[str, Json]) -> Any:
    """Lists and dicts stand for the classes that the program returned, which need not be importable."""
    if tree["type"] is None:
        return next(results)
    children, keys = list(map(partial(_nested, results=results, fields=fields), tree["children_spec"])), None
    with suppress(TypeError, ValueError):
        keys = fields[tree["context"]]["field_names"] if tree["context"] in fields else json.loads(tree["context"])
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # a dataclass lists the fields that are None apart
    if not isinstance(keys, list) or len(keys) != len(children):
        return children
    is_hub_output = re.match(r"(transformers|diffusers)\..*Output", tree["type"])
    return (ModelOutput if is_hub_output else dict)(zip(map(str, keys), children, strict=True))
