"""Exports a torch network to ONNX, and makes its low-precision forms with ONNX Runtime's own tools."""

import onnx
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.transformers.float16 import convert_float_to_float16
from real_inputs import samples
from transformers import AutoModel


def pretrained(name, kind=AutoModel, **changes):
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager", **changes)


class _OneOutput(torch.nn.Module):
    def __init__(self, network, names, pick):
        super().__init__()
        self.network, self.names, self.pick = network, names, pick

    def forward(self, *values):
        feeds = dict(zip(self.names, values, strict=True))
        return self.pick(self.network(**feeds), feeds)


def export(network, data, path, output, pick=None):
    """For a batch of one. The output is the result's attribute of that name, or `pick(result, feeds)`."""
    module = _OneOutput(network, list(data), pick or (lambda result, _: getattr(result, output))).eval()
    example = tuple(map(torch.from_numpy, samples(data)[0].values()))
    program = torch.onnx.export(module, example, input_names=list(data), output_names=[output], verbose=False)
    model = program.model_proto
    del model.graph.value_info[:]  # the quantisers transpose weights, and then trip over their declared shapes
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, data):
        self.feeds = iter(samples(data))

    def get_next(self):
        return next(self.feeds, None)


def static(source, target, calibration, *, per_channel=True, **options):
    quantization.quantize_static(source, target, _Reader(calibration), per_channel=per_channel, **options)


def dynamic(source, target, *, per_channel=True, **options):
    quantization.quantize_dynamic(source, target, per_channel=per_channel, **options)


def float16(source, target):
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def weights_only(source, target, *, bits, block):
    config = DefaultWeightOnlyQuantConfig(block_size=block, is_symmetric=True, bits=bits)
    model = ONNXModel(onnx.load(source))
    model.replace_gemm_with_matmul()  # the quantiser leaves Gemm alone
    quantizer = MatMulNBitsQuantizer(model.model, bits=bits, algo_config=config)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))
