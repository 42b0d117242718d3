"""What a low-precision model loses at its task, measured with ONNX Runtime alone."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
from real_inputs import samples
from scipy.special import log_softmax
from scipy.stats import spearmanr

# A decision is confident if the float model thinks it twice as likely as the next. A near tie has no right answer.
CONFIDENT_MARGIN = np.log(2)


def _really_narrow(path):
    """The CPU provider keeps float16 tensors in float32, unless two operators in a row only move them."""
    model = onnx.load(path)
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        for place, name in enumerate(node.output):
            node.output[place] = f"{name} computed"
            nodes.append(onnx.helper.make_node("Identity", [f"{name} computed"], [f"{name} stored"]))
            nodes.append(onnx.helper.make_node("Identity", [f"{name} stored"], [name]))
    graph = onnx.helper.make_graph(nodes, "narrow", model.graph.input, model.graph.output, model.graph.initializer)
    model.graph.CopyFrom(graph)
    return model.SerializeToString()


def outputs(path, data):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if path.stem == "float16":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(_really_narrow(path) if path.stem == "float16" else path, options)
    return (session.run(None, feeds)[0][0] for feeds in samples(data))


@dataclass(frozen=True)
class Truth:
    measure: str
    reference: float
    candidate: float
    truth: str

    @classmethod
    def of(cls, measure, reference, candidate, loss, same, broken):
        """A loss that is NaN, as for outputs that are NaN or all equal, is broken."""
        truth = "same" if loss <= same else "between" if loss < broken else "broken"
        return cls(measure, float(reference), float(candidate), truth)

    @classmethod
    def of_points(cls, measure, points):
        return cls.of(measure, 100, points, 100 - points, same=2, broken=10)


def decisions_kept(reference, data):
    logits = np.stack(list(outputs(reference, data)))
    ranked = np.sort(logits)
    confident = ranked[:, -1] - ranked[:, -2] >= CONFIDENT_MARGIN

    def measure(path):
        kept = np.array([values.argmax() for values in outputs(path, data)]) == logits.argmax(-1)
        return Truth.of_points(f"% kept of {confident.sum()} confident decisions", 100 * kept[confident].mean())

    return measure


def similarity_ranks(reference, data):
    def similarities(path):
        embeddings = np.stack(list(outputs(path, data)))
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        return (embeddings @ embeddings.T)[np.triu_indices(len(embeddings), 1)]

    expected = similarities(reference)
    measure = f"% rank correlation of {len(expected)} similarities"
    return lambda path: Truth.of_points(measure, 100 * spearmanr(expected, similarities(path)).statistic)


def perplexity(reference, data):
    def of(path):
        chances = [
            np.take_along_axis(log_softmax(logits[:-1], axis=-1), tokens[1:, None], -1)
            for logits, tokens in zip(outputs(path, data), data["input_ids"], strict=True)
        ]
        return np.exp(-np.mean(chances, dtype=np.float64))

    expected = of(reference)

    def measure(path):
        found = of(path)
        return Truth.of("perplexity", expected, found, found / expected - 1, same=0.05, broken=0.5)

    return measure
