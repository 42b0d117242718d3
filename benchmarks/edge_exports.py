"""Exports a PyTorch module with each runtime's own tools. A form with "int8" in it is calibrated on the samples."""

import contextlib
import os

import torch

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")


def to_executorch(network, samples, form, path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    if "int8" in form:
        quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config(True))
        network = prepare_pt2e(torch.export.export(network, (samples[0],)).module(), quantizer)
        for sample in samples:
            network(sample)
        network = convert_pt2e(network)
    partitioners = [XnnpackPartitioner()] if "xnnpack" in form else None
    lowered = to_edge_transform_and_lower(torch.export.export(network, (samples[0],)), partitioner=partitioners)
    path.write_bytes(lowered.to_executorch().buffer)


def to_openvino(network, samples, form, path):
    import openvino

    model = openvino.convert_model(network, example_input=samples[0], input=[list(samples[0].shape)])
    if "int8" in form:
        import nncf

        data = nncf.Dataset([sample.numpy() for sample in samples])
        with contextlib.redirect_stdout(None):  # its progress bars
            model = nncf.quantize(model, data, subset_size=len(samples))
    openvino.save_model(model, path)
