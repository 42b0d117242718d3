"""What the files beside this one hold. tensorkind 0.1.0 wrote them by running this script; they are never rewritten."""

from pathlib import Path

import ml_dtypes
import numpy as np

import tensorkind as tk

TABLE = np.float32([[1.5, -2.25, np.nan], [np.inf, -0.0, 1e-7]])
METADATA = {"author": "é, =1"}
NUMBERS = {
    "table": TABLE,
    "../odd name": np.int64([0, 2**53 + 1, -5]),
    "counting": np.arange(6, dtype=np.uint8).reshape(2, 3),
    "scalar": np.array(True),
    "empty": np.zeros((0, 2), np.float16),
    "complex": np.complex64([1 - 2j]),
    "bfloat16": np.array([1.5, -256], ml_dtypes.bfloat16),
    "int4": np.array([1, -2, 7], ml_dtypes.int4),
    "float6": np.array([0.125, -7.5, 2], ml_dtypes.float6_e2m3fn),
    "int48": np.array([-(2**47), 3], tk.dtype("int48").numpy),
    "vectors": np.array([(1, 2, 255)], tk.dtype("uint8x3").numpy),
    "per_tensor": tk.Quantized(np.int8([-128, 5]), tk.Quantization(0.5, 3)),
    "per_axis": tk.Quantized(np.int8([[1, 2], [3, 4]]), tk.Quantization(np.float32([0.5, 2]), np.int8([0, 1]), 0)),
    "mxfp4": tk.Quantized(
        np.array([[0.5, -6, 3]], ml_dtypes.float4_e2m1fn),
        tk.Quantization(np.array([[0.25]], ml_dtypes.float8_e8m0fnu), 0, 1, 32),
        "mxfp4",
    ),
}
EVERYTHING = NUMBERS | {"strings": np.array(["=1+1", 'a,"b"\nc', "的"], object)}
FILES = {
    "all.safetensors": NUMBERS,
    "sharded.safetensors.index.json": NUMBERS,
    "all.npz": EVERYTHING,
    "all.json": EVERYTHING,
    "set": {name: EVERYTHING[name] for name in ("table", "int4", "per_axis", "strings")},
    **{
        file: {name: EVERYTHING[name]}
        for file, name in {
            "bfloat16.npy": "bfloat16",
            "mxfp4.npy": "mxfp4",
            "int48.pb": "int48",
            "table.csv": "table",
            "counting.csv": "counting",
            "strings.csv": "strings",
            "per_axis.tsv": "per_axis",
            "int4.txt": "int4",
        }.items()
    },
}
DESCRIPTIONS = {"table": "output", "int4": "input", "per_axis": "input", "strings": "input"}

if __name__ == "__main__":
    from tensorkind.files import sharded

    sharded.SHARD_BYTES = 80
    for file, tensors in FILES.items():
        tk.save(Path(__file__).with_name(file), tensors, metadata=METADATA, descriptions=DESCRIPTIONS)
    tk.save(Path(__file__).with_name("int4.bin"), NUMBERS["int4"])
