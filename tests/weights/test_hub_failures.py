"""Downloads from a hub that is busy or that refuses, through the hub's own client."""

import contextlib
import json
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

from splitfire.checkpoint import retry

from support.folders import contents
from support.hub import NAME, hub_of

WEIGHTS = "model.safetensors"
# The client reads its settings when it is imported, so a download takes a process. Its waits are only noted.
DOWNLOAD = f"""
import json, time
from splitfire import SplitfireError
from splitfire.checkpoint import hub
waits = []
time.sleep = waits.append
for attempt in range(ATTEMPTS):
    try:
        outcome = str(hub.locate({NAME!r}))
    except SplitfireError as error:
        outcome = str(error)
    print(json.dumps([outcome, waits]))
    waits.clear()
"""


def failing_hub(folder, failures):
    return hub_of(folder, folder.parent / "home", failures)


def download(hub, attempts=1):
    """Each attempt's folder or error, with the seconds of each wait."""
    command = [sys.executable, "-c", DOWNLOAD.replace("ATTEMPTS", str(attempts))]
    result = subprocess.run(command, env=hub.env, capture_output=True, text=True, timeout=120, check=True)
    return list(map(json.loads, result.stdout.splitlines()))


def test_a_download_outlasts_a_busy_hub_and_names_the_cure_for_a_refusal(folder):
    failures = {
        ("HEAD", "config.json"): [(401, {}), (403, {})],
        ("GET", "config.json"): [(403, {})],
        ("GET", "tokenizer.json"): [(503, {"Retry-After": "86400"}), *[(429, {})] * 6],
        ("GET", WEIGHTS): [(503, {"Retry-After": "77"}), (502, {})],
    }
    with failing_hub(folder, failures) as hub:
        *refusals, (too_long, no_waits), (found, waits) = download(hub, attempts=5)
    assert [("HF_TOKEN" in error, waits) for error, waits in refusals] == [(True, [])] * 3
    assert "busy or down (HTTP 503)" in too_long and no_waits == []
    assert contents(Path(found)) == contents(folder) and waits[-2:] == [77, 2]
    assert len(hub.downloads) == len(set(hub.downloads))


def test_an_unsupported_format_is_refused_before_its_weights_are_downloaded(folder):
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    with failing_hub(folder, {}) as hub:
        ((error, _),) = download(hub)
    assert "NVIDIA's format 'W4A8_AWQ' is not supported" in error and WEIGHTS not in hub.downloads


def unavailable(**headers):
    error = OSError("unavailable")
    error.response = SimpleNamespace(status_code=503, headers=headers)
    return error


@pytest.mark.parametrize("files_arrive", [False, True])
def test_waiting_is_bounded_unless_files_keep_arriving(monkeypatch, files_arrive):
    waits = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=waits.append))

    def attempt():
        if len(waits) < 1000:
            raise unavailable()

    with contextlib.nullcontext() if files_arrive else pytest.raises(OSError, match="unavailable"):
        retry.with_retries(attempt, lambda: len(waits) if files_arrive else 0)
    assert waits == ([1] * 1000 if files_arrive else [1, 2, 4, 8, 16, 32, *[60] * 8])


def test_retry_after_may_be_a_date_or_nonsense():
    def wait_s(value):
        return retry.http_failure(unavailable(**{"Retry-After": value})).retry_after_s

    assert wait_s(formatdate(4e9, usegmt=True)) == pytest.approx(4e9 - time.time(), abs=600)
    assert wait_s("soon") == wait_s("-3") == 0


def test_a_status_is_read_from_the_text_of_the_client_for_large_files():
    error = RuntimeError("CAS service error : HTTP status server error (503 Service Unavailable) for url")
    assert retry.http_failure(error) == retry.HttpFailure(503)
