"""onnxruntime-web's WebAssembly build, under Node. Option: "reference" (no graph optimisation)."""

import itertools
import json
import subprocess
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from tensorkind.dtypes import Kind, dtype
from tensorkind.files.onnx_model import read_onnx_model, tensors_of
from tensorkind.files.onnx_proto import external_range, schema
from tensorkind.graphs.view import Source
from tensorkind.numerics.pack import pack, unpack
from tensorkind.runtimes.install import find_node, find_web_package
from tensorkind.runtimes.protocol import Options, Value

Header = dict[str, Any]
Bytes = NDArray[np.uint8]


def describe() -> dict[str, str]:
    node, package = find_node(), find_web_package()
    version = json.loads((package / "package.json").read_bytes())["version"]
    node_version = subprocess.run([node, "--version"], capture_output=True, text=True, check=True).stdout.strip()
    return {"version": f"{version} on Node {node_version}", "providers": "reference, wasm", "location": str(package)}


def load(source: Source, options: Options) -> "WebSession":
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
        except (EOFError, BrokenPipeError):
            # The worker's models are gone with it. The parent reports Node's last words, and loads them again.
            raise SystemExit(self._process.wait() or 1) from None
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
        content, files = _with_data_files(source)
        optimize = "reference" not in map(str.lower, options.flags)
        request = {"key": self._key, "optimize": optimize, "threads": options.threads, "files": files}
        self._node.call("load", request, [np.frombuffer(content, np.uint8)])
        weakref.finalize(self, self._node.released.append, self._key)

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        given = [(name, value) for name, value in zip(self._source.binding, inputs, strict=True) if value is not None]
        encoded = [encode_tensor(value) for _, value in given]
        headers = [header | {"name": name} for (name, _), (header, _) in zip(given, encoded, strict=True)]
        request = {"key": self._key, "inputs": headers, "outputs": self._source.outputs}
        reply, buffers = self._node.call("run", request, [data for _, data in encoded])
        return list(map(decode_tensor, reply["outputs"], buffers))


def _with_data_files(source: Source) -> tuple[bytes, dict[str, str]]:
    """The model, and the file behind each external data location in it: WebAssembly opens no files itself."""
    if isinstance(source.content, bytes):
        proto, folder = schema.ModelProto.FromString(source.content), source.folder
    else:
        model = read_onnx_model(source.content, source.label)
        proto, folder = model.proto, model.folder
    locations = {external_range(tensor, source.label)[0] for tensor in tensors_of(proto) if tensor.data_location}
    return proto.SerializeToString(), {location: str(Path(folder or "", location)) for location in locations}


def encode_tensor(value: NDArray[Any]) -> tuple[Header, Bytes]:
    element = dtype(value.dtype)
    header = {"type": element.spelling("web"), "dims": value.shape, "arrayName": element.spelling("typedarray")}
    if element.kind is Kind.STRING:
        return header | {"strings": value.ravel().tolist()}, np.empty(0, np.uint8)
    return header, pack(value)


def decode_tensor(header: Header, data: Bytes) -> NDArray[Any]:
    shape = tuple(header["dims"])
    if "strings" in header:
        return np.array(header["strings"], object).reshape(shape)
    return unpack(data, dtype(header["type"], "web"), shape)
