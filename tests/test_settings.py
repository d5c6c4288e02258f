from concurrent.futures import ThreadPoolExecutor

import pytest

import refold
from refold.settings import current_options


@pytest.mark.parametrize(
    ("given", "meant"),
    [("1.5GB", 1_500_000_000), ("400 MiB", 400 * 2**20), (5e8, 500_000_000), ("Keep", "keep")],
)
def test_memory_is_a_mode_or_a_size(given, meant):
    with refold.options(memory=given):
        assert current_options().memory == meant


@pytest.mark.parametrize(
    "setting",
    [{"memory": m} for m in ("lots", "4 parsecs", 0, -1, True, float("nan"))]
    + [{"threads": 0}, {"threads": 1.5}, {"fuse": "no"}],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with (
        pytest.raises(refold.Error, match=f"{next(iter(setting))} must be"),
        refold.options(**setting),
    ):
        pass


def test_options_nest_and_stay_in_their_thread():
    with refold.options(memory="keep", threads=3), refold.options(threads=5):
        assert (current_options().memory, current_options().threads) == ("keep", 5)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(current_options).result().memory == "auto"
    assert current_options().memory == "auto"


def test_options_outrank_our_variables_which_outrank_mxnets(monkeypatch):
    for name, value, meant in [
        ("MXNET_MEMORY_OPT", "0", "keep"),
        ("MXNET_BACKWARD_DO_MIRROR", "1", "sublinear"),
        ("REFOLD_MEMORY", "1KB", 1000),
    ]:
        monkeypatch.setenv(name, value)
        assert current_options().memory == meant
    with refold.options(memory="auto"):
        assert current_options().memory == "auto"
