"""The command line."""

import importlib.metadata
import logging
import socket
import subprocess
import sys

import pytest

from splitfire.cli.flags import server_secret
from splitfire.cli.main import main

from support.checkpoints import edit_json
from support.servers import ENV, SPLITFIRE, serve


def splitfire(*arguments, typed="", **env):
    command = [*SPLITFIRE, *map(str, arguments)]
    return subprocess.run(command, input=typed, env=ENV | env, capture_output=True, text=True, timeout=300)


@pytest.fixture
def refuse(monkeypatch, capsys, caplog):
    """Gives a function like `splitfire` for commands that fail before opening a port. It runs them in this process."""
    caplog.set_level(logging.INFO, "splitfire")  # `main` sets the level too, and this restores it
    for opener in ("serve.Front", "gateway.Front", "worker.bind"):
        monkeypatch.setattr(f"splitfire.cli.{opener}", lambda *_: pytest.fail("the command was not refused"))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["splitfire", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        stdout, stderr = capsys.readouterr()
        status = ending.value.code
        if isinstance(status, str):  # Python prints such a code, and exits with status 1
            stderr += f"{status}\n"
            status = 1
        return subprocess.CompletedProcess(arguments, status, stdout, caplog.text + stderr)

    return run


def assert_one_line(result, cause):
    assert result.returncode in (1, 2)
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1, result.stderr
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-memory", "lots"], "like 55GB"),
        (["--context", "0"], "--context"),
        (["--context", "many"], "--context"),
        (["--dtype", "int3"], "bfloat16"),
        (["--device", "tpu"], "--device"),
        (["--port", "70000"], "--port"),
        (["--api-key", ""], "--api-key is empty"),
        (["--colour"], "--colour"),
        (["--workers", "0"], "--workers"),
        (["--workers", "2", "--decode", "1"], "does not go with"),
        (["--prefill", "1"], "give both"),
        (["--transport", "pigeon"], "--transport"),
        (["--disk-cache-size", "1GB"], "without --disk-cache"),
        (["--mooncake-ssd", "x"], "without --mooncake-store"),
        (["--mooncake-store", "a:b:c"], "HOST:PORT"),
    ],
)
def test_a_bad_flag(refuse, tiny, flags, cause):
    assert_one_line(refuse("serve", tiny, "--port", 0, *flags), cause)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-memory", "64KiB", "--context", "512"], "holds 256 tokens but --context is 512"),
        (["--device", "cuda:99"], "--device cuda:99"),
        (["--disk-cache", "/dev/null/cache"], "Not a directory"),
        (["--host-cache", "9999TB"], "--host-cache is more than"),
    ],
)
def test_a_flag_that_the_worker_refuses(tiny, flags, cause):
    assert_one_line(splitfire("serve", tiny, "--port", 0, *flags), cause)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gateway --host 0.0.0.0", "needs --secret"),
        ("gateway --api-key k", "needs --secret"),
        ("gateway --secret=", "--secret is empty"),
        ("worker --join 192.0.2.1:8000", "need --secret"),
        ("worker --join localhost:1 --host 0.0.0.0", "need --secret"),
        ("worker --join localhost:port", "HOST:PORT"),
        ("worker --join ftp://localhost:1", "HOST:PORT"),
        ("worker --join localhost:1 --role boss", "prefill, decode, both or auto"),
        ("worker", "--join"),
    ],
)
def test_a_bad_fleet_flag(refuse, arguments, cause):
    assert_one_line(refuse(*arguments.split(), "no/model"), cause)


@pytest.mark.parametrize(("verb", "variable"), [("serve", "SPLITFIRE_API_KEY"), ("gateway", "SPLITFIRE_SECRET")])
def test_an_empty_variable_leaves_no_server_open(verb, variable):
    assert_one_line(splitfire(verb, "no/model", HF_HUB_OFFLINE="1", **{variable: ""}), f"{variable} is empty")


def test_a_secret_from_a_file_of_variables_saved_on_windows():
    assert server_secret("--secret", "shared\r") == "shared"


def test_a_bad_model(folder):
    assert_one_line(splitfire("serve"), "MODEL")
    assert_one_line(splitfire("serve", folder / "missing", "--port", 0), "no folder")
    edit_json(folder / "config.json", num_hidden_layers=3)
    assert_one_line(splitfire("serve", folder, "--port", 0), "model.layers.2")


def test_a_hub_name_that_cannot_be_downloaded():
    result = splitfire("serve", "nobody/nothing", "--port", 0, HF_HUB_OFFLINE="1")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: nobody/nothing is not a folder")


def test_a_busy_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(splitfire("serve", tiny, "--port", taken.getsockname()[1]), "already in use")


def test_chat_remembers_until_cleared(real):
    typed = "My name is Ada.\nWhat is my name?\n/clear\nWhat is my name?\n"
    result = splitfire("chat", real, "--temperature", 0, "--max-tokens", 12, typed=typed)
    _, remembered, forgotten = result.stdout.splitlines()
    assert result.returncode == 0 and "Ada" in remembered and "Ada" not in forgotten


def test_chat_with_a_running_server(real):
    with serve(real, "--context", "128", key="secret") as server:
        arguments = "chat", "--url", server.url.removeprefix("http://"), "--temperature", 0, "--max-tokens", 8
        result = splitfire(
            *arguments, typed="word " * 200 + "\nWhat is the capital of France?\n", SPLITFIRE_API_KEY="secret\r"
        )
        assert "Paris" in result.stdout and "does not fit the context" in result.stderr
        assert_one_line(splitfire(*arguments, typed="hi\n"), "API key")
    assert_one_line(splitfire(*arguments, typed="hi\n"), "no server answers")


def test_version_is_that_of_the_installed_package():
    result = splitfire("--version")
    assert (result.returncode, result.stdout) == (0, f"splitfire {importlib.metadata.version('splitfire')}\n")
