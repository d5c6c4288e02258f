import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """PyTorch prints every graph for any handler on this logger, and pytest adds its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
        return (yield)
