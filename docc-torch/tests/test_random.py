"""An export draws random numbers from a seed of its session's.

The seeds are fixed, so these statistical tests give the same verdict on every run.
"""

import math
import pickle
import subprocess

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.export import Dim
from torch.nn import functional as F

import docc.pytorch
from docc.errors import InputError, OutOfRangeError, UnsupportedError
from docc.runtime import GraphExecutor

COUNT = 100_000
SHARES = torch.tensor([0.0, 0.1, 0.6, 0.0, 0.3, 0.0])
NORMAL = distributions.Normal(0, 1).cdf


CONTINUOUS = {
    "rand": (lambda x: torch.rand(x.shape), lambda y: y),
    "rand_like": (lambda x: torch.rand_like(x, dtype=torch.float64), lambda y: y),
    "uniform_": (lambda x: x.clone().uniform_(-1, 3), lambda y: (y + 1) / 4),
    "randn": (lambda x: torch.randn(x.shape), NORMAL),
    "randn_like": (lambda x: torch.randn_like(x.double()), NORMAL),
    "normal_": (lambda x: x.clone().normal_(2, 3), lambda y: NORMAL((y - 2) / 3)),
    "normal": (lambda x: torch.normal(x + 1, x + 2), lambda y: NORMAL((y - 1) / 2)),
    "exponential_": (lambda x: x.clone().exponential_(2), lambda y: 1 - (-2 * y).exp()),
}
"""Each with its distribution function."""
DISCRETE = {
    "randint": (lambda x: torch.randint(-3, 2, x.shape) + 3, [0.2] * 5),
    "randint_like": (lambda x: torch.randint_like(x, 3), [1 / 3] * 3),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.25), [0.75, 0.25]),
    "bernoulli_": (lambda x: x.bool().bernoulli_(0.9), [0.1, 0.9]),
    "one_of_each_row": (lambda x: torch.multinomial(x[:, None] + SHARES, 1)[:, 0], SHARES),
    "with_replacement": (lambda x: torch.multinomial(x[0] + 7 * SHARES, COUNT, True), SHARES),
    "without": (
        lambda x: torch.multinomial(x[:, None] + SHARES, 2)[:, 1],
        [0, 0.06 / 0.4 + 0.03 / 0.7, 0.06 / 0.9 + 0.18 / 0.7, 0, 0.03 / 0.9 + 0.18 / 0.4],
    ),
    "gumbel": (lambda x: F.gumbel_softmax((x[:, None] + SHARES).log()).argmax(1), SHARES),
}


def everything(x):
    drawn = {name: draw(x) for name, (draw, _) in (CONTINUOUS | DISCRETE).items()}
    halves = torch.rand(x.shape, dtype=torch.bfloat16).float()
    return drawn | {"randperm": torch.randperm(x.shape[0]), "halves": halves}


@pytest.fixture(scope="module")
def folder(as_module, tmp_path_factory):
    shapes = ({0: Dim("n", min=2)},)
    path = tmp_path_factory.mktemp("random")
    return docc.pytorch.export(as_module(everything), torch.zeros(COUNT), path, None, shapes)


def draw(run, count=COUNT):
    outputs = run(np.zeros(count, np.float32))
    return dict(zip(run.output_names, map(torch.from_numpy, outputs), strict=True))


def is_same(a, b):
    return all(torch.equal(a[name], b[name]) for name in a)


def test_the_distributions(folder):
    drawn = draw(GraphExecutor(folder))
    for name, (_, cdf) in CONTINUOUS.items():
        # Kolmogorov's bound at the level of a thousandth.
        gaps = cdf(drawn[name].double()).sort().values - (torch.arange(COUNT) + 0.5) / COUNT
        assert gaps.abs().max() * math.sqrt(COUNT) < 1.95, name
    for name, (_, shares) in DISCRETE.items():
        expected = COUNT * torch.as_tensor(shares)
        counts = drawn[name].long().bincount(minlength=len(expected))
        assert ((counts - expected).abs() <= 4 * expected.sqrt()).all(), name
    assert torch.equal(drawn["randperm"].sort().values, torch.arange(COUNT))
    assert torch.equal(drawn["halves"].unique(), torch.arange(256) / 256)
    assert drawn["randn"].abs().max() > 4


def test_operators_neighbours_calls_and_seeds_are_independent(folder):
    run = GraphExecutor(folder)
    first, second = draw(run), draw(run)
    run.seed(1)
    rows = [x for drawn in (first, second, draw(run)) for x in drawn.values()]
    rows += [torch.arange(COUNT), *(x.roll(1) for x in first.values())]
    correlations = torch.stack([x.double() for x in rows]).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() * math.sqrt(COUNT) < 5


def test_the_numbers_depend_on_the_seed_and_the_calls_since(folder):
    run = GraphExecutor(folder)
    run.threads = 1
    unseeded, session = draw(run), run.session()
    run.seed(2**64 - 1)
    first, branch, second = draw(run), pickle.loads(pickle.dumps(run)), draw(run)
    run.threads = 3
    assert is_same(draw(session), unseeded)
    session.seed(2**64 - 1)
    assert is_same(draw(session), first)
    with pytest.raises(OutOfRangeError):
        session(np.full(5, np.nan, np.float32))
    assert all(is_same(draw(x), second) for x in (session.copy(), session, branch))
    session.reset()
    assert is_same(draw(session), unseeded)
    for seed in (-1, 2**64, 0.5):
        with pytest.raises(InputError, match="seed"):
            run.seed(seed)


def test_cpp_draws_what_python_does(folder, tmp_path):
    (tmp_path / "main.cpp").write_text("""
        #include <docc.hpp>
        int main(int, char **arguments) {
          auto session = docc::Module::load(arguments[1], "cpu").session();
          float x[2] = {};
          session.seed(1ull << 40);
          std::printf("%a", session.forward({docc::Tensor::view(x, {2})})[0].data<float>()[1]);
        }
    """)
    build = ["g++", "-std=c++17", f"-I{folder}/include", "main.cpp", "-ldl"]
    subprocess.run(build, check=True, cwd=tmp_path)
    run = GraphExecutor(folder)
    run.seed(1 << 40)
    said = subprocess.check_output([tmp_path / "a.out", folder], text=True)
    assert float.fromhex(said) == draw(run, 2)["rand"][1]


class Walk(nn.Module):
    def __init__(self):
        super().__init__()
        self.place = nn.Buffer(torch.zeros(3))

    def forward(self):
        return self.place.add_(self.step()).clone()

    def step(self):
        return torch.randn(3)


def test_entries_share_the_generator_beside_other_state(exported):
    run = exported(Walk(), None, entries={"forward": (), "step": ()})
    steps = [run.entry("step")()[0] for _ in range(3)]
    run.reset()
    run.load_params(Walk().state_dict())
    got = [*run(), *run.entry("step")(), *run()]
    torch.testing.assert_close(got, [steps[0], steps[1], steps[0] + steps[2]])


def test_an_unused_draw_makes_no_state(as_module, exported):
    assert not exported(as_module(lambda x: (torch.rand([]), x + 1)[1]), torch.ones(2)).params


def drawn_twice(x):
    with torch.random.fork_rng(devices=[]):
        first = torch.rand(2)
    return x + first - torch.rand(2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x + (torch.manual_seed(3) and torch.rand(2)), "seeds PyTorch's generator"),
        (lambda x: x + (torch.default_generator.manual_seed(3) and torch.rand(2)), "seeds"),
        (drawn_twice, "sets it back"),
        (lambda x: x + torch.rand(2, generator=torch.default_generator), "a Generator"),
        (lambda x: torch.cond(x.sum() > 0, torch.rand_like, torch.sin, (x,)), "outside cond"),
        (torch.poisson, "(?s)poisson.*Draw with rand"),
    ],
)
def test_what_cannot_be_drawn_is_refused(as_module, exported, function, message):
    with pytest.raises(UnsupportedError, match=message):
        exported(as_module(function), torch.ones(2))
