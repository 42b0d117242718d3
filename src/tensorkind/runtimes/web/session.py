"""onnxruntime-web's WebAssembly build, under Node. Option: "reference" (no graph optimisation)."""

import itertools
import json
import math
import signal
import subprocess
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import DType, Kind, dtype
from tensorkind.errors import InputError, ModelError
from tensorkind.files.formats.onnx_proto import external_range, schema, set_external_range, tensor_dtype
from tensorkind.models.formats import read_graph
from tensorkind.models.graph import Source
from tensorkind.models.onnx.parser import read_onnx_model, tensors_of
from tensorkind.models.targets import view_for
from tensorkind.numerics.pack import pack, unpack
from tensorkind.runtimes.install import find_node, find_web_package
from tensorkind.runtimes.protocol import Options, Value
from tensorkind.runtimes.web.bridge import CARRIER, bridge, outer_name

Header = dict[str, Any]
Bytes = NDArray[np.uint8]
_WASM_BYTES = 1 << 32


def describe() -> dict[str, str]:
    node, package = find_node(), find_web_package()
    version = json.loads((package / "package.json").read_bytes())["version"]
    node_version = subprocess.run([node, "--version"], capture_output=True, text=True, check=True).stdout.strip()
    return {"version": f"{version} on Node {node_version}", "providers": "reference, wasm", "location": str(package)}


def load(source: Source, options: Options) -> WebSession:
    options.refuse_unknown("web", ["reference", "wasm"])
    return WebSession(source, options)


class _Node:
    """One process holds all of a worker's models, so that the WebAssembly is compiled once."""

    def __init__(self) -> None:
        command = [find_node(), str(Path(__file__).with_name("web.mjs")), str(find_web_package())]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.keys = itertools.count()
        self.released: list[int] = []  # sessions to drop, which go with the next request

    def call(self, method: str, request: Header, buffers: Sequence[Bytes]) -> tuple[Header, list[Bytes]]:
        """Raises RuntimeError with the runtime's own words."""
        released = [self.released.pop() for _ in range(len(self.released))]
        envelope = {"method": method, "released": released, "sizes": [buffer.size for buffer in buffers]}
        header = json.dumps(request | envelope).encode()
        requests = cast(BinaryIO, self._process.stdin)
        try:
            requests.write(len(header).to_bytes(4, "little") + header)
            requests.writelines(buffer.data for buffer in buffers)
            requests.flush()
            reply = json.loads(self._read(int(self._read(4).view("<u4")[0])).tobytes())
            results = [self._read(size) for size in reply["sizes"]]
        except EOFError, BrokenPipeError:
            # The worker's models are gone with it. The parent reports Node's last words, and loads them again.
            status = self._process.wait()
            raise SystemExit(f"Node was stopped ({signal.strsignal(-status)})." if status < 0 else 1) from None
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply, results

    def _read(self, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        if self._process.stdout.readinto(data) != size:  # type: ignore[union-attr]
            raise EOFError
        return data


_node = cache(_Node)


class WebSession:
    def __init__(self, source: Source, options: Options) -> None:
        self.notes: tuple[str, ...] = ()
        self._source, self._node = source, _node()
        self._key = next(self._node.keys)
        weakref.finalize(self, self._node.released.append, self._key)
        proto, weights = (None, []) if source.format == "ort" else _with_weights_apart(source)
        optimize = "reference" not in map(str.lower, options.flags)
        request = {"key": self._key, "optimize": optimize, "threads": options.threads, "weights": weights}

        def create() -> Header:
            content = source.read() if proto is None else proto.SerializeToString()
            return self._node.call("load", request, [np.frombuffer(content, np.uint8)])[0]

        self._bridged: dict[str, DType] = {}
        try:
            reply = create()
        except RuntimeError as error:
            if not str(error).startswith("unsupported data type"):
                raise
            if proto is None or not source.is_variant:
                raise _cannot_bind(source) from None
            self._bridged = bridge(proto)
            reply = create()
        self._containers = set(reply["containers"])
        if self._containers and not source.is_variant:
            raise _cannot_bind(source)

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        headers, buffers = [], []
        for name, value in zip(self._source.binding, inputs, strict=True):
            if value is not None:
                header, data = encode_tensor(value.astype(CARRIER.numpy) if name in self._bridged else value)
                headers.append(header | {"name": self._outer(name)})
                buffers.append(data)
        # JavaScript cannot read a sequence, so an inner one comes back empty.
        wanted = [name for name in self._source.outputs if name not in self._containers]
        request = {"key": self._key, "inputs": headers, "outputs": list(map(self._outer, wanted))}
        reply, buffers = self._node.call("run", request, buffers)
        results = dict(zip(wanted, map(decode_tensor, reply["outputs"], buffers, strict=True), strict=True))
        results |= {name: results[name].astype(self._bridged[name].numpy) for name in self._bridged.keys() & wanted}
        return [results.get(name, []) for name in self._source.outputs]

    def _outer(self, name: str) -> str:
        return outer_name(name) if name in self._bridged else name


def _with_weights_apart(source: Source) -> tuple[schema.ModelProto, list[Header]]:
    """The model, with a location of its own for each external tensor; and where Node finds the bytes of each.

    WebAssembly opens no files, and a whole one may be more than Node can read or 32 bits can address.
    """
    if isinstance(source.content, bytes):
        proto, folder = schema.ModelProto.FromString(source.content), source.folder
    else:
        model = read_onnx_model(source.content, source.label)
        proto, folder = model.proto, model.folder
    weights: list[Header] = []
    for tensor in (tensor for tensor in tensors_of(proto) if tensor.data_location):
        location, offset, length = external_range(tensor, source.label)
        size = tensor_dtype(tensor, source.label).nbytes(math.prod(tensor.dims)) if length is None else length
        file, own_location = Path(folder or "", location), f"weight{len(weights)}"
        if offset + size > file.stat().st_size:
            raise ModelError(f"tensor {tensor.name!r} ends at byte {offset + size} of {location!r}, which is shorter.")
        weights.append({"location": own_location, "file": str(file), "offset": offset, "size": size})
        set_external_range(tensor, own_location, 0, size)
    if (total := sum(weight["size"] for weight in weights)) > _WASM_BYTES:
        raise ModelError(f"its weights take {total / 2**30:.1f} GiB, and WebAssembly's memory holds 4 GiB at most.")
    return proto, weights


def _cannot_bind(source: Source) -> ModelError:
    problems = view_for(read_graph(source.content, label=source.label), "web").problems
    return ModelError(" ".join(problems) or "onnxruntime-web cannot bind the type of one of its outputs.")


def encode_tensor(value: NDArray[Any]) -> tuple[Header, Bytes]:
    element = dtype(value.dtype)
    header = {"type": element.spelling("web"), "dims": value.shape, "arrayName": element.spelling("typedarray")}
    if element.kind is Kind.STRING:
        if any("\0" in text for text in value.flat):
            raise InputError("a string holds a NUL character, at which onnxruntime-web would cut it short.")
        return header | {"strings": value.ravel().tolist()}, np.empty(0, np.uint8)
    return header, pack(value)


def decode_tensor(header: Header, data: Bytes) -> NDArray[Any]:
    shape = tuple(header["dims"])
    if "strings" in header:
        return np.array(header["strings"], object).reshape(shape)
    return unpack(data, dtype(header["type"], "web"), shape)
