"""The fixtures and hooks of the main suite."""

from conftest import *  # noqa: F403
