"""Several processes, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mx.networks import assert_same_values
from mx.parallel.together import CHECKS

import refold
from refold import mx, settings
from refold.ir.dtypes import DType
from refold.ir.types import TensorType
from refold.runtime.devices import count_gpus
from refold.train.buckets import BUCKET_BYTES, in_buckets

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="stops workers with signals")

HERE = Path(__file__).parent
PATIENCE = 240  # seconds, after which a test fails and does not hang


@contextmanager
def running(*arguments, stop=None, **variables):
    paths = [str(HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": loopback}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | variables,
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(stop or signal.SIGKILL)


def under_torchrun(workers, folder, *checks):
    """Gives its exit status."""
    torchrun = (
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={workers}",
        "--local-addr=127.0.0.1",
    )
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"
    script = HERE / "together.py", folder, *checks
    with running(*torchrun, *meeting, *script, stop=signal.SIGTERM, REFOLD_THREADS="") as process:
        return process.wait(PATIENCE)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The folder of reports, and torchrun's exit status."""
    folder = tmp_path_factory.mktemp("workers")
    return folder, under_torchrun(2, folder)


@pytest.mark.gpu
def test_gpus_sum_through_nccl(tmp_path):
    status = under_torchrun(min(count_gpus(), 2), tmp_path, "the_gpu_runtime_sums_its_own_tensors")
    assert status == 0, "\n".join(path.read_text() for path in tmp_path.iterdir())


@pytest.mark.parametrize("name", CHECKS)
def test_under_torchrun(launch, name):
    reports = [path.read_text() for path in launch[0].glob(f"{name}.*")]
    assert reports == ["", ""], "\n".join(reports) or "an earlier check stopped the workers"


def test_workers_exit_cleanly(launch):
    assert launch[1] == 0


@pytest.mark.parametrize(
    ("fate", "count", "timeout"), [("SIGKILL", 4, 10 * PATIENCE), ("SIGSTOP", 2, 6)]
)
@pytest.mark.slow
def test_the_others_stop_when_a_worker_dies_or_hangs(tmp_path, fate, count, timeout):
    """Of four in a ring, one exchanges nothing with the dead one, and its neighbours live on."""
    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        *survivors, _ = [
            stack.enter_context(
                running(
                    *(HERE / "doomed.py", tmp_path, rank, count, fate),
                    REFOLD_WORKER_TIMEOUT=str(timeout),
                    REFOLD_THREADS="1",
                )
            )
            for rank in range(count)
        ]
        for rank, worker in enumerate(survivors):
            errors = json.loads(threads.submit(worker.stdout.readline).result(PATIENCE))
            assert f"worker {rank} has lost the others" in errors["fit"]
            assert errors["barrier"] == errors["fit"]
            assert "middle of an update" in errors["save"]
            assert errors["load"] is None
        for worker in survivors:
            worker.stdin.close()
        assert [worker.wait(PATIENCE) for worker in survivors] == [0] * len(survivors)
    _, arguments, _ = mx.model.load_checkpoint(tmp_path / "model", 1)
    assert_same_values(arguments, mx.nd.load(tmp_path / "seen-0"), 0)
    assert not (tmp_path / "model-0002.params").exists()


def test_stores_that_cannot_be_made_say_why(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    for name, cause in [
        ("dist_sync", "RANK.*torchrun"),
        ("dist_async", "'dist_async'.*asynchronous.*'dist_sync'"),
        ("horovod", "'horovod'.*'dist_sync'"),
        ("dist_synk", "did you mean 'dist_sync'"),
    ]:
        with pytest.raises(refold.Error, match=cause):
            mx.kv.create(name)
    monkeypatch.setenv("REFOLD_WORKER_TIMEOUT", "soon")
    with pytest.raises(refold.Error, match=r"REFOLD_WORKER_TIMEOUT.*'soon'"):
        mx.kv.create("dist_sync")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(refold.Error, match=r"refold\[torch\]"):
        mx.kv.create("dist_sync")


def test_local_training_imports_no_torch():
    script = (
        "import sys; from refold import mx; mx.mod, mx.kv.create(); print('torch' in sys.modules)"
    )
    with running("-c", script) as process:
        assert process.stdout.read() == "False\n"


def test_workers_on_one_machine_divide_its_cpus(monkeypatch):
    monkeypatch.setattr(settings, "usable_cpus", lambda: 8)
    monkeypatch.delenv("REFOLD_THREADS")
    for workers, threads in (("3", 2), ("16", 1), ("0", 8), ("many", 8)):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", workers)
        assert settings.current_options().threads == threads


@given(st.lists(st.tuples(st.integers(0, 400_000), st.sampled_from(["f2", "f4"])), max_size=30))
def test_each_array_is_in_one_bucket_of_its_type(arrays):
    types = {i: TensorType((size,), DType.of(dtype)) for i, (size, dtype) in enumerate(arrays)}
    buckets = in_buckets(types)
    assert sorted(i for bucket in buckets for i in bucket) == [i for i in types if types[i].size]
    assert list(map(min, buckets)) == sorted(map(min, buckets), reverse=True)
    for bucket in buckets:
        assert len({types[i].dtype for i in bucket}) == 1
        assert sum(types[i].nbytes for i in bucket) <= BUCKET_BYTES


def test_parts_hold_every_sample_once(tmp_path):
    data = np.arange(11.0)[:, None]
    np.savetxt(tmp_path / "data.csv", data)
    for make in (
        lambda **part: mx.io.NDArrayIter(data, shuffle=True, **part),
        lambda **part: mx.io.CSVIter(data_csv=tmp_path / "data.csv", data_shape=1, **part),
    ):
        parts = [make(batch_size=1, num_parts=3, part_index=index) for index in range(3)]
        seen = [sorted(batch.data[0].asscalar() for batch in part) for part in parts]
        assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
        with pytest.raises(refold.Error, match="part_index must be from 0 to 2"):
            make(batch_size=1, num_parts=3, part_index=3)
