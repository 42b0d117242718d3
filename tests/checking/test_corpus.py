"""Published models and their twins."""

import pytest
from mutants import mutator

import tensorkind as tk

RESNETS = ["resnet8_f32.onnx", "resnet8_f32.tflite", "resnet8_int8.tflite", "resnet8_qdq.onnx"]
PAIRS = [
    ("dtln1.onnx", "dtln1.tflite"),
    ("dtln1.tflite", "dtln1_dynq.tflite"),
    ("dtln1_dynq.tflite", "dtln1.onnx"),
    ("keypoint.onnx", "keypoint.tflite"),
    ("ultraface_slim.onnx", "ultraface_slim.tflite"),
    ("blazeface.onnx", "blazeface_fp16.tflite"),
    ("kws_f32.tflite", "kws_int8.tflite"),
    ("hello_f32.tflite", "hello_int8.tflite"),
    *((a, b) for a in RESNETS for b in RESNETS if a != b),
]
ALONE = """conv_16x8.tflite fc_int4.tflite forest_zipmap.onnx gather_string.tflite lfm2_tiny.onnx micro_speech.tflite
    mnist.onnx mnist_external.onnx multi_signature.tflite silero_vad.onnx squeezenet_fp16.onnx ssd_postprocess.tflite"""


@pytest.mark.parametrize(("reference", "candidate"), PAIRS)
def test_a_pair_agrees_until_a_layer_is_scrambled(corpus, reference, candidate):
    reference, candidate = corpus / "models" / reference, corpus / "models" / candidate
    assert tk.check(reference, candidate).verdict == ("close" if "ultraface" in reference.name else "agree")
    assert tk.check(reference, candidate, outputs_only=True).ok
    source = mutator(candidate)
    mutants = (source.mutant("weights scrambled", site) for site in range(source.sites // 3, source.sites))
    scrambled = next(filter(None, mutants))
    assert tk.check(reference, scrambled.content).verdict == "differ"


@pytest.mark.parametrize("name", ALONE.split())
def test_alone(corpus, name):
    report = tk.check(corpus / "models" / name)
    assert report.verdict in ("identical", "agree") and report.compared >= len(report.outputs) > 0


def test_a_model_that_the_runtime_rejects(corpus, cli):
    result = cli("check", corpus / "models/person_detect.tflite")
    assert result.returncode == 2 and "person_detect.tflite" in result.stderr and "quantized_dimension" in result.stderr


def test_kernels_that_round_differently_agree(corpus):
    report = tk.check(corpus / "models/resnet8_int8.tflite")
    assert report.verdict == "agree"
    assert all(layer.max_abs_error <= 1.001 * layer.step for layer in report.layers)
    assert report.outputs[0].max_abs_error > 2 * report.layers[-1].step


def test_an_epsilon_is_close(corpus):
    report = tk.check(corpus / "models/ultraface_slim.onnx", corpus / "models/ultraface_slim.tflite")
    assert [output.candidate for output in report.outputs] == ["Identity_1", "Identity"]
    assert all("CONV_2D" in fault.op and "BatchNormalization" in fault.reference_operators for fault in report.faults)
    assert sum(fault.snr_db < 108 for fault in report.faults) >= 8


def test_retrained_models_are_judged_by_their_outputs(corpus):
    report = tk.check(corpus / "models/hello_f32.tflite", corpus / "models/hello_int8.tflite")
    assert report.candidate.tensors_paired == 1 and "3 operators could not be judged" in str(report)


def test_noise_is_ranked(corpus):
    report = tk.check(corpus / "models/resnet8_f32.tflite", corpus / "models/resnet8_int8.tflite")
    ranked = [layer.snr_db for layer in report.noisiest]
    assert len(ranked) > 10 and ranked == sorted(ranked) and "most noise" in str(report)


@pytest.mark.parametrize(
    ("reference", "mutated", "kind", "cause"),
    [
        ("resnet8_f32.onnx", "resnet8_f32.tflite", "weights 5% off", "factor"),
        ("resnet8_f32.tflite", "resnet8_f32.tflite", "activation dropped", "clipping"),
        ("resnet8_f32.onnx", "resnet8_int8.tflite", "kernel transposed", None),
        ("resnet8_int8.tflite", "resnet8_int8.tflite", "moved range", "quantization"),
        ("resnet8_qdq.onnx", "resnet8_qdq.onnx", "channels reversed", None),
        ("blazeface.onnx", "blazeface_fp16.tflite", "bias dropped", "offset"),
        ("ultraface_slim.onnx", "ultraface_slim.onnx", "wrong epsilon", None),
    ],
)
def test_one_planted_fault_gives_one_finding(corpus, reference, mutated, kind, cause):
    source = mutator(corpus / "models" / mutated)
    mutant = next(filter(None, (source.mutant(kind, site) for site in range(source.sites // 3, source.sites))))
    report = tk.check(corpus / "models" / reference, mutant.content)
    (fault,) = report.faults
    assert fault.op == mutant.operator and (fault.candidate == mutant.tensor or "qdq" in mutated)
    assert cause is None or cause in [each.kind for each in fault.causes]


def test_a_model_without_scales_is_not_compared_with_floats(corpus):
    with pytest.raises(tk.Error, match=r"holds no scales|runtimes install tosa"):
        tk.check(corpus / "models/resnet8_f32.onnx", corpus / "models/resnet8_int8.tosa")
