"""Supplied inputs, data sets and recordings."""

import json
import os
import signal

import numpy as np
import pytest
from PIL import Image

import tensorkind as tk

IMAGES = tk.random("float32", (6, 3, 32, 32), seed=0, low=-1, high=1)


@pytest.fixture
def pair(examples):
    return examples / "model.onnx", examples / "model_faulty.tflite"


def test_every_form_of_one_input_gives_the_same_result(pair, tmp_path):
    image = IMAGES[:1]
    expected = tk.check(*pair, inputs=image).outputs[0].snr_db
    np.save(tmp_path / "nhwc.npy", image.transpose(0, 2, 3, 1))
    np.save(tmp_path / "no_batch.npy", image[0].astype(np.float64))
    np.savez(tmp_path / "with_labels.npz", labels=[3], pixels=image)
    image.tofile(tmp_path / "flat.bin")
    np.savetxt(tmp_path / "rows.csv", image.reshape(96, 32), delimiter=",")
    tk.save(tmp_path / "named.safetensors", {"image": image})
    for path in tmp_path.iterdir():
        report = tk.check(*pair, inputs=path, outputs_only=True)
        assert (report.samples, report.outputs[0].snr_db) == (1, expected), path.name


def test_an_input_that_does_not_fit(pair, tmp_path):
    np.save(tmp_path / "small.npy", IMAGES[:, :, :8])
    with pytest.raises(tk.Error, match=r"small\.npy holds \[6,3,8,32\].*float32\[1,3,32,32\]"):
        tk.check(*pair, inputs=tmp_path / "small.npy")
    with pytest.raises(tk.Error, match="Did you mean 'image'"):
        tk.check(*pair, inputs={"imag": IMAGES})
    with pytest.raises(tk.Error, match="no samples"):
        tk.check(*pair, inputs=IMAGES[:0])


def test_a_folder_and_a_sample_axis_name_the_worst_sample(pair, tmp_path):
    snrs = [tk.check(*pair, inputs=image, outputs_only=True).outputs[0].snr_db for image in IMAGES]
    for number, image in enumerate(IMAGES):
        np.save(tmp_path / f"s{number}.npy", image)
    folder, stacked = (tk.check(*pair, inputs=source) for source in (tmp_path, IMAGES))
    assert folder.samples == stacked.samples == 6 and folder.outputs[0].snr_db == stacked.outputs[0].snr_db
    assert (folder.outputs[0].worst_sample, folder.outputs[0].worst_snr_db) == (
        f"s{np.argmin(snrs)}.npy",
        pytest.approx(min(snrs)),
    )
    assert folder.faults[0].candidate == "conv2d_2"


def test_top1_agreement(corpus):
    models = [corpus / "models" / name for name in ("resnet8_f32.tflite", "resnet8_int8.tflite")]
    pixels = tk.random("uint8", (200, 8, 8, 3), seed=0).repeat(4, 1).repeat(4, 2)
    with tk.open(models[0]) as exact, tk.open(models[1]) as rough:
        winners = [
            (exact.run(x.astype(np.float32))[0].argmax(), rough.run((x.astype(int) - 128).astype(np.int8))[0].argmax())
            for x in pixels[:, np.newaxis]
        ]
    report = tk.check(*models, inputs=pixels)
    assert report.outputs[0].top1_agreement == np.mean([a == b for a, b in winners]) < 1


def test_images_are_fitted_and_the_report_says_how(pair, tmp_path, cli):
    (tmp_path / "cats").mkdir()
    (tmp_path / "labels.txt").write_text("cats\n")
    for name in ("cats/a.png", "cats/b.JPG"):
        Image.new("RGB", (50, 40), (255, 0, 51)).save(tmp_path / name)
    report = tk.check(*pair, inputs=tmp_path)
    assert report.samples == 2 and "resized to 32x32 (bilinear), RGB, NCHW, scaled to 0 to 1" in report.inputs[0].values
    cli("run", pair[1], "--input", tmp_path / "cats/a.png", "--range", "-1:1", "-o", tmp_path / "run.npz")
    np.testing.assert_allclose(tk.load(tmp_path / "run.npz")["input_1"][0, 5, 7], [1, -1, -0.6], atol=1e-6)


def test_jobs_give_the_serial_report(pair):
    assert tk.check(*pair, samples=1200, jobs=2).to_json() == tk.check(*pair, samples=1200, jobs=1).to_json()


def test_a_cluster_gives_the_serial_report_even_if_a_worker_is_killed(pair, tmp_path):
    distributed = pytest.importorskip("distributed")
    np.save(tmp_path / "set.npy", tk.random("float32", (1500, 3, 32, 32), seed=1, low=-1, high=1))
    serial = tk.check(*pair, inputs=tmp_path / "set.npy").to_json()

    class KillFirstBusyWorker(distributed.WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if finish == "memory" and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options, local_directory=tmp_path) as cluster, cluster.get_client() as client:
        assert tk.check(*pair, inputs=tmp_path / "set.npy", cluster=cluster.scheduler_address).to_json() == serial
        client.register_plugin(KillFirstBusyWorker())
        assert tk.check(*pair, inputs=tmp_path / "set.npy", cluster=cluster.scheduler_address).to_json() == serial
    assert (tmp_path / "killed").exists()


@pytest.mark.parametrize("name", ["run.safetensors", "run.npz", "run.json"])
@pytest.mark.parametrize("samples", [1, 3])
def test_a_recording_is_a_side(pair, examples, tmp_path, cli, name, samples):
    assert cli("run", pair[0], "-o", tmp_path / name, "--layers", "--samples", samples).returncode == 0
    assert tk.check(tmp_path / name, pair[0]).verdict == "identical"
    assert tk.check(examples / "model.tflite", tmp_path / name).verdict == "agree"
    assert [fault.candidate for fault in tk.check(tmp_path / name, pair[1]).faults] == ["conv2d_2"]
    assert [fault.reference for fault in tk.check(pair[1], tmp_path / name).faults] == ["conv2d_2"]


def test_a_quantised_recording_against_a_float_model(corpus, tmp_path, cli):
    recording = tmp_path / "device.safetensors"
    cli("run", corpus / "models/resnet8_int8.tflite", "-o", recording, "--layers", "--samples", 4)
    for sides in ((recording, corpus / "models/resnet8_f32.onnx"), (corpus / "models/resnet8_f32.onnx", recording)):
        report = tk.check(*sides)
        assert report.verdict == "agree" and report.compared >= 15


@pytest.mark.parametrize("name", ["out.bin", "out.csv", "out.pb", "out.npy"])
def test_dumped_outputs(pair, tmp_path, cli, name):
    np.save(tmp_path / "in.npy", IMAGES)
    assert cli("run", pair[0], "--input", tmp_path / "in.npy", "-o", tmp_path / name).returncode == 0
    assert tk.check(pair[0], tmp_path / name, inputs=tmp_path / "in.npy").verdict == "identical"
    assert tk.check(tmp_path / name, pair[1], inputs=tmp_path / "in.npy").verdict == "differ"
    with pytest.raises(tk.Error, match="--input"):
        tk.check(pair[0], tmp_path / name)


def test_run_never_overwrites_its_input(pair, tmp_path, cli):
    np.save(tmp_path / "in.npy", IMAGES)
    assert cli("run", pair[0], "--input", tmp_path / "in.npy", "-o", tmp_path / "in.npy").returncode == 2
    assert np.array_equal(np.load(tmp_path / "in.npy"), IMAGES)


def test_published_inputs_and_outputs(corpus, tmp_path, cli):
    def verdict(model, expected, given):
        result = cli(
            "check",
            f"{corpus}/models/{model}",
            corpus / "tensors" / expected,
            "--input",
            corpus / "tensors" / given,
            "--json",
        )
        return json.loads(result.stdout)["verdict"]

    assert verdict("conv_16x8.tflite@litert:reference", "conv_16x8_golden.csv", "conv_16x8_input.csv") == "identical"
    assert verdict("mnist.onnx", "mnist_output.pb", "mnist_input.pb") in ("identical", "agree")
    assert verdict("mnist.onnx", "mnist_28_output.csv", "mnist_28.csv") == "agree"
    assert verdict("mnist.onnx", "mnist_output.pb", "mnist_28.csv") == "differ"
    for form in ("png", "csv"):
        cli(
            "run",
            corpus / "models/mnist.onnx",
            "--input",
            corpus / f"tensors/mnist_28.{form}",
            "-o",
            tmp_path / f"{form}.npz",
        )
    assert all(
        np.array_equal(tk.load(tmp_path / "png.npz")[name], values)
        for name, values in tk.load(tmp_path / "csv.npz").items()
    )


def test_a_recording_remembers_its_signature(corpus, tmp_path, cli):
    model = corpus / "models/multi_signature.tflite"
    cli("run", model, "--signature", "sub", "-o", tmp_path / "sub.npz")
    assert tk.check(tmp_path / "sub.npz", model).verdict == "identical"
