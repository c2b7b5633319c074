"""Real coding clients, set up as docs/clients.md says, against the gateway. Run by `make clients`."""

import itertools
import os
import re
import socket
import subprocess

import pytest

from splitfire.text.encoder import shared_length

from support.scripted import scripted
from support.servers import ROOT

MODULES = ROOT / ".clients/node_modules"
PROGRAMS = ["opencode-linux-x64/bin", ".bin", "@openai/codex-linux-x64/vendor/x86_64-unknown-linux-musl/codex-path"]
CONTEXT = 131072  # the test tokenizer needs a token for every two characters
OPENCODE_EXTRAS = "AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE", "EXTERNAL_SKILLS"
OFFLINE = {f"OPENCODE_DISABLE_{extra}": "1" for extra in OPENCODE_EXTRAS}
OFFLINE |= {"OPENCODE_PURE": "1", "PI_OFFLINE": "1", "PI_TELEMETRY": "0"}
TO_RESPONSES = {"@ai-sdk/openai-compatible": "@ai-sdk/openai", "openai-completions": "openai-responses"}

NOTE = "# the café closes at six"  # only a tool's result can bring this into a prompt
OLD, NEW, ANSWER = 'timeout = "30 s"', 'timeout = "60 s"', "The timeout is now a minute."
# For each client: calls, and what the result of each must say.
STEPS = {
    "opencode": [
        ("read", {"filePath": "settings.py", "limit": 20}, NOTE),
        ("edit", {"filePath": "settings.py", "oldString": OLD, "newString": NEW}, "Edit applied successfully"),
    ],
    "Codex": [
        ("exec_command", {"cmd": "cat settings.py", "yield_time_ms": 20000}, NOTE),
        ("exec_command", {"cmd": "sed -i s/30/60/ settings.py && cat settings.py", "yield_time_ms": 20000}, NEW),
    ],
    "pi": [
        ("read", {"path": "settings.py", "limit": 20}, NOTE),
        ("edit", {"path": "settings.py", "edits": [{"oldText": OLD, "newText": NEW}]}, "Successfully replaced"),
    ],
}
# How each template's model writes its reasoning, and what it puts between text and a call.
STYLES = {"qwen3": ("<think>\n{}\n</think>\n\n", "\n"), "qwen3_coder": ("", "\n\n"), "kimi": ("{}</think>", "")}
RUNS = [("opencode", "chat"), ("opencode", "responses"), ("Codex", "responses"), ("pi", "chat"), ("pi", "responses")]


@pytest.fixture(autouse=True)
def only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("the clients must not reach a network: run `make clients`", 1)


def configure(client, api, home, url):
    """Writes the client's documented file under `home`, and returns its documented command."""
    section = (ROOT / "docs/clients.md").read_text().split(f"\n## {client}\n")[1].split("\n## ")[0]
    config, command = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    changes = {"http://127.0.0.1:8000": url, "32768": str(CONTEXT)} | (TO_RESPONSES if api == "responses" else {})
    path = home / re.search(r"`~/(.*)`:", section)[1]
    path.parent.mkdir(parents=True)
    path.write_text(re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], config))
    if client == "opencode":  # it fetches its plugin package unless that seems to be installed
        (path.parent / "node_modules").mkdir()
        (path.parent / "package-lock.json").write_text('{"packages":{"":{"dependencies":{"@opencode-ai/plugin":"*"}}}}')
    return command


class Agent:
    """A script that makes the calls, one a turn, and then answers. `turns` has each prompt and its answer, as ids."""

    def __init__(self, server, template, steps):
        self._server, self.turns = server, []
        (thought, gap), form = STYLES[template], server.text_model.dialect.format.forms[0]
        self._aside = thought.format("Easy.") + "A longer timeout"
        self._answers = [
            thought.format(f"Step {n}.") + f"Calling {name}." + gap + form.write([(name, arguments)], n)
            for n, (name, arguments, _) in enumerate(steps)
        ]
        self._answers.append(thought.format("Done.") + ANSWER)

    def __call__(self, prompt):
        if "title generator" in prompt:  # opencode has the conversation named, in a request of its own
            return self._aside
        answer = self._answers[min(len(self.turns), len(self._answers) - 1)]
        tokens = self._server.text_model.tokenizer.encode(answer, add_bos=False)
        self.turns.append((self._server.requests[-1].prompt, tokens))
        return tokens


@pytest.mark.parametrize("template", STYLES)
@pytest.mark.parametrize(("client", "api"), RUNS)
def test_a_client_reads_edits_and_answers(text_folder, tmp_path, caplog, client, api, template):
    caplog.set_level("INFO", "aiohttp.access")
    home, project, steps = tmp_path / "home", tmp_path / "project", STEPS[client]
    search_path = os.pathsep.join([*(str(MODULES / folder) for folder in PROGRAMS), os.environ["PATH"]])
    env = OFFLINE | {"HOME": str(home), "PATH": search_path, "LANG": "C.UTF-8"}
    subprocess.run(["git", "init", "--quiet", project], env=env, check=True)
    (project / "settings.py").write_text(f"{NOTE}\n{OLD}\n")

    with scripted(text_folder(template), CONTEXT) as server:
        server.script = agent = Agent(server, template, steps)
        command = ["timeout", "--kill-after=5", "90", "sh", "-c", configure(client, api, home, server.url)]
        run = subprocess.run(command, cwd=project, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    output = run.stdout + run.stderr
    assert run.returncode == 0 and ANSWER in run.stdout, output
    assert (project / "settings.py").read_text() == f"{NOTE}\n{NEW}\n", output
    assert len(agent.turns) == len(steps) + 1, output
    assert set(re.findall(r'"POST /v1/(\w+)\S* HTTP/1.1" (\d+)', caplog.text)) == {(api, "200")}
    for (*_, result), (earlier, _), (later, _) in zip(steps, agent.turns, agent.turns[1:], strict=False):
        assert result not in server.decode(earlier) and result in server.decode(later)
    for (prompt, answer), (later, _) in itertools.pairwise(agent.turns):
        if (kept := shared_length(cached := prompt + answer, later)) < len(cached):
            pytest.fail(f"{server.decode(cached[kept:])!r} came back as {server.decode(later[kept:])!r}")
