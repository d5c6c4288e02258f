"""Helpers for tests written against MXNet.

Those tests import `*` from here, and count on getting the modules `mx`, `np` and so on that way.
"""

import os
import sys
import time

import numpy as np

from refold.mx.test_utils import comparing, gradients, samples, setting
from refold.mx.test_utils.comparing import *  # noqa: F403
from refold.mx.test_utils.gradients import *  # noqa: F403
from refold.mx.test_utils.samples import *  # noqa: F403
from refold.mx.test_utils.setting import *  # noqa: F403
from refold.mx.util import use_np

mx = sys.modules["refold.mx"]

__all__ = ["mx", "np", "os", "sys", "time", "use_np"]
__all__ += comparing.__all__
__all__ += gradients.__all__
__all__ += samples.__all__
__all__ += setting.__all__
