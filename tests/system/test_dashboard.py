"""The dashboard in headless Chromium, in a network namespace that has only loopback."""

import os
import shutil

import pytest

from support.hosts import run_isolated
from support.vision import write_idefics3


def test_the_dashboard_in_a_browser(text_folder, tmp_path):
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs `chromium` on the PATH")
    run_isolated("support.browser", text_folder("plain"), write_idefics3(tmp_path))
