"""`mx.np` and `mx.npx`, beyond what MXNet's recorded answers show."""

import numpy as onp
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from refold import mx
from refold.mx import autograd, np, npx

DRAWS = 20_000
DISTRIBUTIONS = {
    "beta": (2, 5),
    "chisquare": (3,),
    "exponential": (2,),
    "f": (5, 12),
    "gamma": (0.7, 2),
    "gumbel": (1, 2),
    "laplace": (1, 2),
    "logistic": (1, 2),
    "lognormal": (0.5, 0.4),
    "normal": (1, 2),
    "pareto": (3,),
    "poisson": (4,),
    "power": (3,),
    "randint": (-3, 8),
    "rayleigh": (2,),
    "uniform": (1, 4),
    "weibull": (1.5,),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_sampler_has_the_distribution_of_numpy_s(name):
    np.random.seed(0)
    ours = getattr(np.random, name)(*DISTRIBUTIONS[name], size=DRAWS).asnumpy()
    theirs = getattr(onp.random.RandomState(0), name)(*DISTRIBUTIONS[name], size=DRAWS)
    marks = onp.quantile(theirs, onp.linspace(0.02, 0.98, 25))
    assert_allclose(*[(x[:, None] <= marks).mean(axis=0) for x in (ours, theirs)], atol=0.02)


def test_draws_follow_their_weights():
    np.random.seed(0)
    chances = [0.1, 0, 0.6, 0.3]
    chosen = np.random.choice(4, DRAWS, p=np.array(chances))
    for counts in (np.bincount(chosen), np.random.multinomial(DRAWS, chances)):
        assert_allclose(counts / DRAWS, chances, atol=0.02)
    assert sorted(np.random.choice(4, 3, replace=False, p=np.array(chances)).tolist()) == [0, 2, 3]


def test_a_draw_passes_its_gradient_to_its_parameters():
    mean, spread = np.array([1, 2]), np.array([3, 4])
    mean.attach_grad(), spread.attach_grad()
    with autograd.record():
        drawn = np.random.normal(mean, spread)
    drawn.backward()
    assert mean.grad.tolist() == [1, 1]
    assert_allclose(spread.grad, (drawn - mean) / spread, 1e-5)


def test_both_kinds_of_array_share_memory_and_the_tape():
    x = mx.nd.array([1, 2])
    x.attach_grad()
    with autograd.record():
        y = mx.nd.square(np.dot(x.as_np_ndarray(), np.array([3, 4])).as_nd_ndarray())
    y.backward()
    assert_array_equal(x.grad, [66, 88])
    x.as_np_ndarray()[0] = 5
    assert x[0].asscalar() == 5


def test_a_function_that_runs_in_numpy_refuses_to_lose_a_gradient():
    x = np.array([1, 2, 3])
    x.attach_grad()
    with autograd.record():
        y = np.cumprod(x) + x
    with pytest.raises(mx.MXNetError, match="cumprod has no gradient"):
        y.backward()


def test_lists_and_dicts_are_saved_as_in_mxnet_1(tmp_path):
    path, given = tmp_path / "arrays", [np.array(2.5), np.zeros((0, 3)), np.arange(3) > 1]
    npx.save(path, given)
    loaded = npx.load(path)
    npx.save(path, dict(zip("abc", given, strict=True)))
    for x, *copies in zip(given, loaded, npx.load(path).values(), strict=True):
        for y in copies:
            assert type(y) is np.ndarray
            assert_array_equal(y.asnumpy(), x.asnumpy(), strict=True)


def test_a_mask_on_the_tape_may_choose_other_elements_each_time():
    x = np.array([1, -2, 3])
    x.attach_grad()
    for limit, gradient in [(0, [2, 0, 6]), (2, [0, 0, 6]), (5, [0, 0, 0])]:
        with autograd.record():
            y = (x[x > limit] ** 2).sum()
        y.backward()
        assert x.grad.tolist() == gradient
