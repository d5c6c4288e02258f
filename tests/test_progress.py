import sys

import pytest

from refold.support import progress


@pytest.mark.parametrize("terminal", [True, False])
def test_long_work_shows_progress_only_on_a_terminal(terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with progress.progress("Planning") as advance:
        advance(0.5)
        with progress.suppressed():
            advance(0.75)
    shown = capsys.readouterr().err
    assert ("Planning  50%" in shown) == terminal
    assert "75%" not in shown
