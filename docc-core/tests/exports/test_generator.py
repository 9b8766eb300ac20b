"""`Generator`, on the model `Chain`. test_native.py has the same from C and C++."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

from docc.errors import FormatError, InputError, OutOfRangeError
from docc.exporter import Extras, write_folder
from docc.runtime import Generator, GraphExecutor
from docc.runtime.manifest import Bundle
from docc.runtime.tensors import Tensor


@pytest.fixture(scope="module")
def exported(chain, tmp_path_factory):
    return chain.export(tmp_path_factory.mktemp("chain"), "openmp", "toy")


@pytest.fixture
def llm(exported):
    return Generator(exported)


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append((sum(tokens) + 1) % 77)
    return tokens[len(prompt) :]


def always(llm, logits):
    llm.load_params({"table": np.tile(np.float32(logits), (77, 1))})


def test_each_call_starts_afresh_and_ends_after_a_stop_token(llm):
    assert (llm.max_length, llm.stop_tokens) == (3000, (0, 71))
    for each in (llm, llm, pickle.loads(pickle.dumps(llm)), llm.to("toy")):
        assert list(each.generate([36])) == [37, 74, 71]
    assert list(llm.generate([36], max_new_tokens=2)) == [37, 74]
    assert list(llm.generate([36], max_new_tokens=0)) == []
    assert list(llm.generate([36], stop_tokens=[74])) == [37, 74]
    assert list(llm.generate([36], 50, stop_tokens=())) == greedy([36], 50)


@pytest.mark.parametrize(
    "ids",
    [
        *[(1, 2, 3), [[1, 2, 3]], range(1, 4), np.uint8([1, 2, 3])],
        *[np.int32([[3, 2, 1]])[:, ::-1], Tensor(np.int64([[1, 2, 3]])).__dlpack__()],
    ],
)
def test_ids_as_people_have_them(llm, ids):
    (token,) = llm.generate(ids, np.int64(1), np.float32(0))
    assert token == 7 and type(token) is int


def test_streams_and_threads_do_not_meet(llm):
    first, second = llm.generate([1], 3), llm.generate([2], 3)
    assert [*zip(first, second, strict=True)] == [(2, 3), (4, 6), (8, 12)]

    def sample(seed):
        return tuple(llm.generate([1], 100, temperature=1, seed=seed, stop_tokens=()))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(sample, range(8))) == list(map(sample, range(8)))
    assert len({sample(seed) for seed in (0, 1, None, None)}) == 4


def test_a_session_holds_the_prompt_and_each_token_that_was_given(llm):
    system = llm.session()
    system([[5, 6]])
    for _ in range(2):
        assert list(llm.generate([1], 2, session=system.copy())) == greedy([5, 6, 1], 2)
    history = [5, 6, 2, *islice(llm.generate([2], session=system), 2)]
    history += [3, *llm.generate([3], 2, session=system)]
    assert list(llm.generate([4], 2, session=system)) == greedy([*history, 4], 2)


def test_a_stream_outlives_its_generator_and_frees_its_session_when_abandoned(exported):
    llm = Generator(exported)
    session = llm.session()
    stream, state = llm.generate([1], session=session), weakref.ref(session._instance)
    del llm, session
    gc.collect()
    assert next(stream) == 2 and state() is not None
    stream.close()
    assert state() is None


def test_a_cache_that_fills_up_raises_after_all_that_fits(llm):
    session, tokens = llm.session(), []
    with pytest.raises(OutOfRangeError):
        llm.generate([1] * 3001, session=session)
    with pytest.raises(OutOfRangeError):
        for token in llm.generate([1] * 2997, stop_tokens=(), session=session):
            tokens.append(token)
    assert tokens == greedy([1] * 2997, 3)
    session.reset()
    assert list(llm.generate([1], 1, session=session)) == [2]


def chances(logits, temperature, top_k=None, top_p=1):
    order = np.argsort(-logits)[:top_k]
    shares = np.exp((logits[order] - logits.max()) / temperature)
    shares[np.cumsum(shares) - shares >= top_p * shares.sum()] = 0
    return np.bincount(order, shares / shares.sum(), len(logits))


@pytest.mark.parametrize(
    "options",
    [
        *[{"temperature": t} for t in (1e-300, 0.5, 2, 1e300)],
        *[{"temperature": 3, "top_k": k} for k in (1, 2, 40, 76, 77, 10**12)],
        *[{"temperature": 2, "top_p": p} for p in (1e-300, 0.3, 0.9)],
        {"temperature": 3, "top_k": 10, "top_p": 0.7},
    ],
    ids=str,
)
def test_tokens_come_as_often_as_they_should(llm, options):
    logits = np.random.default_rng(1).permutation(np.linspace(1000, 1006, 77))
    logits[[0, 33]] = -np.inf
    always(llm, logits)
    tokens = [
        x for k in range(4) for x in llm.generate([1], 2500, seed=k, stop_tokens=(), **options)
    ]
    found, expected = np.bincount(tokens, minlength=77), 10_000 * chances(logits, **options)
    # The root of a count has a standard deviation of about a half, also where it is small.
    assert (abs(np.sqrt(found) - np.sqrt(expected)) <= 2 * (expected > 0)).all()


def test_the_first_token_of_neighbouring_seeds_is_as_random(llm):
    always(llm, np.zeros(77))
    assert len({next(llm.generate([1], temperature=1, seed=k)) for k in range(700)}) == 77


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"temperature": 1, "top_k": 3}])
def test_logits_that_are_not_finite(llm, options):
    for place in (0, 40, 76):
        always(llm, np.where(np.arange(77) == place, np.inf, 0))
        assert list(llm.generate([1], 1, **options)) == [place]
        always(llm, np.where(np.arange(77) == place, np.nan, -np.arange(77)))
        with pytest.raises(InputError, match=f"NaN as the logit of token {place}"):
            list(llm.generate([1], **options))
    always(llm, np.full(77, -np.inf))
    with pytest.raises(InputError, match="allows no token"):
        list(llm.generate([1], **options))


def test_of_equal_tokens_greedy_takes_the_first(llm):
    always(llm, np.arange(77) >= 35)
    assert list(llm.generate([1], 1)) == [35]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": []}, "at least one token"),
        ({"ids": "Hello"}, "Tokenize it first"),
        ({"ids": [[1], [2]]}, r"\[n\] or \[1, n\], but got int64\[2, 1\]"),
        ({"ids": [1.0]}, "but got float64"),
        ({"ids": [2**70]}, "but got object"),
        ({"ids": None}, "but got NoneType"),
        ({"max_new_tokens": -1}, "max_new_tokens must be an integer"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must be an integer"),
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"temperature": np.nan}, "temperature must be 0 or more"),
        ({"temperature": "1"}, "temperature must be a number"),
        ({"top_k": 0.9}, "top_k must be an integer"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"top_p": 40}, "top_p must be above 0"),
        ({"seed": 2**64}, "seed must be an integer"),
        ({"stop_tokens": ["</s>"]}, "stop_tokens: expected integers"),
        ({"session": True}, "must be a Session"),
    ],
)
def test_bad_arguments_raise_at_once_and_change_nothing(llm, arguments, message):
    session = llm.session()
    with pytest.raises(InputError, match=message):
        llm.generate(**{"ids": [5], "session": session, **arguments})
    assert next(llm.generate([1], session=session)) == 2


def test_what_is_no_generator(llm, folder, tmp_path):
    with pytest.raises(FormatError, match="is no generator"):
        Generator(folder)
    with pytest.raises(InputError, match="belongs to another model"):
        llm.generate([1], session=GraphExecutor(folder).session())
    extras = Extras(settings={"generator": {"max_length": 9, "stop_tokens": []}})
    write_folder(tmp_path, Bundle.read(folder), GraphExecutor(folder).params, extras)
    with pytest.raises(FormatError, match=r"does not turn int64\[1, n\]"):
        Generator(tmp_path).generate([1])
