import os
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def isolated_environment(tmp_path_factory):
    """A cold cache, no settings from outside, and the graph verified after every pass."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("REFOLD_", "MXNET_"))]:
            patch.delenv(name)
        patch.setenv("REFOLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("REFOLD_VERIFY", "1")
        yield
