"""One layer of causal attention with a cache, and the ways in which tracing spoils it."""

import numpy as np
from small_models import model, normal

SIGNATURE = """(int64[batch,length] input_ids, float[batch,past,16] past_key, float[batch,past,16] past_value)
    => (float[batch,length,50] logits, float[batch,total,16] present_key, float[batch,total,16] present_value)"""


def decoder(
    past="past = Gather(past_shape, one)",
    visible="visible = GreaterOrEqual(behind, zero)",
    cache="present_key = Concat<axis=1>(past_key, key)",
    **constants,
):
    body = f"""past_shape = Shape(past_key); ids_shape = Shape(input_ids); {past}; length = Gather(ids_shape, one)
        total = Add(past, length); places = Range(past, total, one)
        words = Gather(table, input_ids); order = Gather(positions, places); x = Add(words, order)
        query = MatMul(x, wq); key = MatMul(x, wk); value = MatMul(x, wv)
        {cache}; present_value = Concat<axis=1>(past_value, value)
        keys = Transpose<perm=[0,2,1]>(present_key); scores = MatMul(query, keys)
        keys_shape = Shape(keys); count = Gather(keys_shape, two); columns = Range(zero, count, one)
        first = Sub(count, length); own = Range(first, count, one)
        rows = Unsqueeze(own, last); behind = Sub(rows, columns); {visible}
        masked = Where(visible, scores, lowest); weights = Softmax(masked); mixed = MatMul(weights, present_value)
        logits = MatMul(mixed, head)"""
    numbers = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "last": np.int64([1]), "lowest": -1e9}
    shapes = {
        "table": (50, 16),
        "positions": (2048, 16),
        "wq": (16, 16),
        "wk": (16, 16),
        "wv": (16, 16),
        "head": (16, 50),
    }
    weights = {name: normal(*shape, seed=seed, scale=0.25) for seed, (name, shape) in enumerate(shapes.items())}
    return model(body, SIGNATURE, **numbers, **weights, **constants)


def windowed(size):
    visible = "seen = GreaterOrEqual(behind, zero); near = Less(behind, window); visible = And(seen, near)"
    return decoder(visible=visible, window=np.int64(size))
