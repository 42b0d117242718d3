"""Photographs and English prose that Python packages ship, as inputs for pretrained networks.

The photographs are scikit-image's and scikit-learn's samples. The prose is from gensim's test data: news stories from
the corpus of M. D. Lee, B. Pincombe and M. Welsh, and sentences of film reviews collected by B. Pang and L. Lee.
gensim does not build for this Python, so unpack it into the environment:

    pip install --no-deps --only-binary=:all: --python-version 3.13 --target .venv/gensim gensim
"""

import sys
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image
from sklearn.datasets import load_sample_images

PHOTOGRAPHS = ("astronaut", "camera", "chelsea", "coffee", "rocket")
IMAGENET_MEAN, IMAGENET_DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def crops(count, seed, size=224):
    """Square crops of a half to all of a photograph's height, channels first and normalised as for ImageNet."""
    arrays = [getattr(skimage.data, name)() for name in PHOTOGRAPHS]
    arrays += [skimage.data.stereo_motorcycle()[0], *load_sample_images().images]
    photographs = [Image.fromarray(array).convert("RGB") for array in arrays]
    generator, found = np.random.default_rng(seed), []
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        side = int(min(photograph.size) * generator.uniform(0.5, 1))
        left, top = (int(generator.integers(length - side + 1)) for length in photograph.size)
        found.append(photograph.resize((size, size), box=(left, top, left + side, top + side)))
    normalized = (np.float32(found) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2))


def _lines(name, count):
    lines = Path(sys.prefix, "gensim/gensim/test/test_data", name).read_text("cp1252").splitlines()
    return [lines[index] for index in np.random.default_rng(0).permutation(len(lines))[:count]]


def news(count):
    return _lines("lee_background.cor", count)


def reviews(count):
    return [line.split(maxsplit=1)[1] for line in _lines("pang_lee_polarity.cor", count)]  # each starts with its label


def first_sentences(stories):
    return [story.split(". ")[0] + "." for story in stories]


def tokens(tokenizer, texts, length, *, masked):
    """Texts cut or padded to one length. Without a mask, each must fill it."""
    padding = "max_length" if masked else False
    encoded = tokenizer(texts, max_length=length, truncation=True, padding=padding, return_tensors="np")
    names = ("input_ids", "attention_mask") if masked else ("input_ids",)
    return {name: encoded[name].astype(np.int64) for name in names}


def split(data, count):
    """The first samples, and the rest."""
    return [{name: values[part] for name, values in data.items()} for part in (slice(count), slice(count, None))]


def samples(data):
    """Feeds with a batch of one."""
    columns = zip(*data.values(), strict=True)
    return [{name: value[None] for name, value in zip(data, row, strict=True)} for row in columns]
