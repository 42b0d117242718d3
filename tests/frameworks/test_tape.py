"""The operators of a traced call, run again on other values, give what the module itself gives."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch_models import module_of, nn, torch

from tensorkind.checking.sides.binding import bind
from tensorkind.models.graph import Role


def traced(module, x):
    return bind(module_side(module), [(None, x)], None)[0].graph


def module_side(module):
    from tensorkind.runtimes.hosted.recognition import hosted_model

    return hosted_model(module)


def assert_replays(module, shape=(4, 4)):
    first, second = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    graph = traced(module, first)
    fed = {graph.inputs[0].name: second.numpy()}
    assert graph.holds_for(fed)
    with torch.no_grad():
        expected = module(second.clone())
    inner = graph.rewrite(graph.observable).binding(fed)
    np.testing.assert_allclose(inner["output"], expected, rtol=1e-5, atol=1e-6)
    # Fed its own tensors at every place, each operator has to give its own again.
    cut = graph.rewrite(graph.observable, {name: graph.specs[name] for name in inner}).binding(fed | inner)
    for name, values in inner.items():
        np.testing.assert_allclose(cut[name], values, rtol=1e-5, atol=1e-6)


VIEWS = [
    lambda t: t,
    lambda t: t.t(),
    lambda t: t.data,
    lambda t: t.detach(),
    lambda t: t.contiguous(),
    lambda t: t.clone(),
    lambda t: t.flip(0),
    lambda t: t * 2,
    lambda t: t.reshape(2, 8).view(4, 4),
    lambda t: t.to(torch.float32),
    lambda t: t.double().type_as(t),
    lambda t: torch.empty_like(t).copy_(t),
]
WRITES = [
    lambda t, u: t.relu_(),
    lambda t, u: t.add_(u.clone()),
    lambda t, u: t[1:3].mul_(3),
    lambda t, u: t[:, 0].copy_(u[2].clone()),
    lambda t, u: t.__setitem__((0, slice(None, None, 2)), 7.0),
    lambda t, u: t.__setitem__([0, 2], u[:2].clone()),
    lambda t, u: t.diagonal().zero_(),
    lambda t, u: t.chunk(2, 1)[1].sub_(1),
    lambda t, u: torch.add(u.clone(), 1, out=t),
    lambda t, u: t.masked_fill_(u > 0, -1),
    lambda t, u: t.t_(),
]
STEP = st.tuples(st.sampled_from(VIEWS), st.sampled_from(WRITES), st.integers(0, 9), st.integers(0, 9))


@given(st.lists(STEP, min_size=1, max_size=6))
def test_views_and_writes_in_any_order(steps):
    def forward(self, x):
        pool = [x, x + 1]
        for view, write, first, second in steps:
            pool.append(view(pool[first % len(pool)]))
            write(pool[second % len(pool)], pool[first % len(pool)])
        return torch.stack(pool)

    assert_replays(module_of(forward))


def with_gradient(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin().square().sum(), x)[0]


def with_autocast(self, x):
    with torch.autocast("cpu"):
        return self.layer(x).float()


def with_new_memory(self, x):
    total, rows = torch.tensor([1.0, 2, 3, 4]), x.new_empty(4, 4)
    for place, row in enumerate(x):
        total += row
        rows[place] = total
    return rows


@pytest.mark.parametrize(
    "module",
    [
        module_of(with_gradient),
        module_of(with_autocast, layer=nn.Linear(4, 4)),
        module_of(with_new_memory),
        module_of(lambda self, x: x),
        module_of(lambda self, x: x.t().as_strided((2, 2), (1, 2), 1)),
        module_of(lambda self, x: torch.fft.ifft(torch.fft.fft(x).conj()).real),
        module_of(lambda self, x: torch.sparse.mm(self.links, x), links=torch.eye(4).to_sparse()),
        module_of(lambda self, x: self.cell(x)[1][1], cell=nn.LSTM(4, 3, 2)),
        module_of(lambda self, x: torch.cond(x.sum() > -99, torch.sin, torch.cos, (x,))),
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
    ],
    ids=["gradient", "autocast", "new memory", "same", "strides", "complex", "sparse", "lstm", "cond", "encoder"],
)
def test_unusual_code(module):
    assert_replays(module)
    assert not traced(module, torch.ones(4, 4)).has_state


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x + 1 if x.sum() > 0 else x - 1,
        lambda self, x: x * x.max().item(),
        lambda self, x: x + sum(x.tolist()),
        lambda self, x: x + torch.from_numpy(np.sort(x.numpy())),
        lambda self, x: x[x > 0],
    ],
)
def test_a_trace_knows_the_values_that_it_does_not_hold_for(forward):
    x = torch.arange(1.0, 5)
    graph = traced(module_of(forward), x)
    assert graph.holds_for({"x": x.numpy()})
    assert not graph.holds_for({"x": -x.numpy()})


def test_float64_reaches_through_casts():
    graph = traced(module_of(lambda self, x: (x.float() + 1e8) - 1e8), torch.ones(3))
    x = np.float32([0.25, 1, 2])
    assert graph.rewrite(["output"]).binding({"x": x})["output"].tolist() == [0, 0, 0]
    assert graph.in_float64("output", {"x": x}).tolist() == x.tolist()


def test_dropout_draws_only_in_training():
    module = nn.Sequential(nn.Linear(4, 4), nn.Dropout())
    for is_training in (True, False):
        roles = {operator.role for operator in traced(module.train(is_training), torch.ones(2, 4)).operators}
        assert (Role.RANDOM in roles) == is_training
