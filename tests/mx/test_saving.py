"""Saves that fail, are killed, or run at the same time."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import refold
from refold import mx
from refold.mx.formats.files import together, writing


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def dense(width):
    module = mx.mod.Module(
        mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=width), ["data"], []
    )
    module.bind([("data", (1, 2))])
    module.init_params()
    module.init_optimizer()
    return module


SAVES = {
    "module": lambda m, prefix: m.save_checkpoint(prefix, 1, save_optimizer_states=True),
    "model": lambda m, prefix: mx.model.save_checkpoint(prefix, 1, m.symbol, *m.get_params()),
    "rnn": lambda m, prefix: mx.rnn.save_rnn_checkpoint([], prefix, 1, m.symbol, *m.get_params()),
    "callback": lambda m, prefix: mx.callback.do_checkpoint(prefix)(0, m.symbol, *m.get_params()),
}


@pytest.mark.parametrize("earlier", [True, False])
@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("how", SAVES)
def test_a_checkpoint_that_fails_at_its_last_file_changes_none(
    tmp_path, monkeypatch, how, call, earlier
):
    if earlier:
        SAVES[how](dense(2), tmp_path / "net")
    before, module, real, calls = contents(tmp_path), dense(3), getattr(os, call), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == (3 if how == "module" else 2):
            raise OSError(28, "No space left on device")
        return real(*arguments)

    monkeypatch.setattr(os, call, failing)
    with pytest.raises(refold.Error, match=r"cannot save .*net-0001\.params.*No space"):
        SAVES[how](module, tmp_path / "net")
    assert contents(tmp_path) == before


def test_any_later_save_clears_the_drafts_of_a_killed_one(tmp_path):
    killed = (
        "import os, sys; from refold import mx;"
        "os.fsync = lambda _: os.kill(os.getpid(), 9);"
        "mx.nd.save(sys.argv[1], [])"
    )
    ended = subprocess.run([sys.executable, "-c", killed, tmp_path / "first"], check=False)
    (draft,) = tmp_path.iterdir()
    assert abs(ended.returncode) == 9
    if sys.platform == "win32":  # where only its age tells
        os.utime(draft, (0, 0))
    (tmp_path / ".refold-notes").touch()
    mx.nd.save(tmp_path / "second", [])
    assert contents(tmp_path).keys() == {"second", ".refold-notes"}


def test_a_save_leaves_alone_the_drafts_of_a_living_one(tmp_path):
    with together(), ThreadPoolExecutor(1) as other:
        with writing(tmp_path / "slow") as file:
            file.write(b"slow")
        other.submit(mx.nd.save, tmp_path / "quick", []).result()
        assert (tmp_path / "quick").exists()
        assert not (tmp_path / "slow").exists()
    assert contents(tmp_path).keys() == {"slow", "quick"}


def test_writers_of_the_same_files_do_not_mix_them(tmp_path):
    def save(number):
        with together():
            for name in "abc":
                with writing(tmp_path / name) as file:
                    file.write(b"%d" % number)

    with ThreadPoolExecutor(4) as writers:
        for _ in range(5):
            list(writers.map(save, range(4)))
            assert contents(tmp_path) == dict.fromkeys("abc", (tmp_path / "a").read_bytes())
