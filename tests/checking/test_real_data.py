"""Text and pictures as inputs, prepared as the model's own pipeline would."""

import json

import numpy as np
import pytest
from decoders import decoder, windowed
from PIL import Image
from small_models import model, normal, saved

import tensorkind as tk

WORDS = ["[PAD]", "[UNK]", "the", "cat", "sat", "on", "a", "mat", "naïve"]
LINES = ["the cat sat on a mat", "a naïve cat", "the dog sat"]


@pytest.fixture
def tokenizer(tmp_path):
    words = {"type": "WordLevel", "vocab": {word: number for number, word in enumerate(WORDS)}, "unk_token": "[UNK]"}
    fields = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (tmp_path / "tokenizer.json").write_text(json.dumps(fields))
    (tmp_path / "lines.txt").write_text("\n".join(LINES), encoding="utf-8")
    return tmp_path


def embedder(length="length", rows=9, names=("input_ids", "attention_mask")):
    ids, mask = names
    body = f"""e = Gather(table, {ids}); f = Cast<to=1>({mask}); u = Unsqueeze(f, two); m = Mul(e, u)
        y = ReduceSum<keepdims=0>(m, one)"""
    signature = f"(int64[batch,{length}] {ids}, int64[batch,{length}] {mask}) => (float[batch,4] y)"
    return model(body, signature, table=normal(rows, 4), one=np.int64([1]), two=np.int64([2]))


def fed(cli, path, *flags):
    """What `run` feeds a model."""
    result = cli("run", path, "-o", path.with_suffix(".npz"), *flags)
    assert result.returncode == 0, result.stderr
    return tk.load(path.with_suffix(".npz"))


@pytest.mark.parametrize("names", [("input_ids", "attention_mask"), ("args_0", "args_1")])
def test_lines_are_tokenised_and_padded(cli, tokenizer, names):
    path = saved(tokenizer / "m.onnx", embedder(5, names=names))
    values = fed(cli, path, "-i", tokenizer / "lines.txt", "--tokenizer", tokenizer)
    assert values[names[0]][:, 0].tolist() == [[2, 3, 4, 5, 6], [6, 8, 3, 0, 0], [2, 1, 4, 0, 0]]
    assert values[names[1]][:, 0].sum(1).tolist() == [5, 3, 3]


def test_each_line_has_its_own_length(tokenizer):
    text = tokenizer / "saved.TXT"
    text.write_bytes(("\ufeff" + "\r\n\r\n".join(LINES) + "\r\n").encode())
    for inputs in (text, np.array(LINES)):
        report = tk.check(embedder(), inputs=inputs, tokenizer=tokenizer / "tokenizer.json")
        assert (report.ok, report.samples, report.is_invented) == (True, 3, False)
        assert report.inputs[0].shape == (1, 6)


def test_a_prompt_is_decoded_from(tokenizer):
    report = tk.check(decoder(), windowed(8), inputs=tokenizer / "lines.txt", tokenizer=tokenizer, dims={"past": 0})
    assert report.verdict == "differ" and report.discoveries[0].inputs == "step 3 of decoding"


def test_text_that_does_not_suit(tokenizer):
    lines = tokenizer / "lines.txt"
    with pytest.raises(tk.Error, match=r"lines.txt:1 gives the token 7, but the model knows 5"):
        tk.check(embedder(rows=5), inputs=lines, tokenizer=tokenizer)
    with pytest.raises(tk.Error, match="no input takes token ids"):
        tk.check(model("y = Tanh(x)"), inputs=lines, tokenizer=tokenizer)
    with pytest.raises(tk.Error, match=r"needs one \.txt file"):
        tk.check(embedder(), tokenizer=tokenizer)
    with pytest.raises(tk.Error, match=r"lines\.txt is not a tokenizer\.json"):
        tk.check(embedder(), inputs=lines, tokenizer=lines)
    lines.write_bytes("naïve".encode("latin-1"))
    with pytest.raises(tk.Error, match=r"lines\.txt.*utf-8"):
        tk.check(embedder(), inputs=lines, tokenizer=tokenizer)


@pytest.fixture
def photo(tmp_path):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 80, 3), dtype=np.uint8))
    picture.save(tmp_path / "photo.png")
    (tmp_path / "onnx").mkdir()
    return picture, saved(tmp_path / "onnx/m.onnx", model("y = Tanh(x)", "(float[1,3,h,w] x) => (float[1,3,h,w] y)"))


def standardised(picture, mean, std):
    return ((np.asarray(picture) / 255 - mean) / std).transpose(2, 0, 1)[np.newaxis]


@pytest.mark.parametrize(
    ("flag", "mean", "std"),
    [("ImageNet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), (".1, .2, .3:.5", (0.1, 0.2, 0.3), 0.5)],
)
def test_normalize(cli, tmp_path, photo, flag, mean, std):
    values = fed(cli, photo[1], "-i", tmp_path / "photo.png", "--normalize", flag)["x"]
    np.testing.assert_allclose(values, standardised(photo[0], mean, std), atol=1e-5)


@pytest.mark.parametrize("flag", ["imagnet", "1,2:3,4", "0:0", "1,2,3", "nan:1"])
def test_a_normalisation_that_is_none(photo, flag):
    with pytest.raises(tk.Error, match="--normalize"):
        tk.check(photo[1], normalize=flag)


def test_normalize_does_not_pass_over_tensors(photo):
    with pytest.raises(tk.Error, match="applies to pictures"):
        tk.check(photo[1], inputs=normal(1, 3, 20, 20), normalize="imagenet")


@pytest.mark.parametrize(
    ("fields", "resized", "box"),
    [
        ({"size": {"height": 20, "width": 30}}, (30, 20), None),
        ({"size": 20}, (20, 20), None),
        ({"size": {"shortest_edge": 24}, "do_center_crop": True, "crop_size": 20}, (40, 24), (10, 2, 30, 22)),
        ({"size": 21, "crop_pct": 0.875}, (40, 24), (9, 1, 30, 22)),
        ({"size": {"shortest_edge": 48, "longest_edge": 40}}, (40, 24), None),
    ],
)
def test_the_config_beside_a_model(cli, tmp_path, photo, fields, resized, box):
    config = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "resample": 3, **fields}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    expected = photo[0].resize(resized, Image.Resampling.BICUBIC).crop(box)
    values = fed(cli, photo[1], "-i", tmp_path / "photo.png")["x"]
    np.testing.assert_allclose(values, standardised(expected, config["image_mean"], config["image_std"]), atol=1e-5)


@pytest.mark.parametrize("text", ["{", "[]", '{"size": 99999}', '{"image_mean": [1], "image_std": [0]}'])
def test_a_damaged_config(tmp_path, photo, text):
    (tmp_path / "onnx/preprocessor_config.json").write_text(text)
    with pytest.raises(tk.Error, match=r"preprocessor_config\.json"):
        tk.check(photo[1], inputs=tmp_path / "photo.png")
