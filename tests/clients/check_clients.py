"""Real coding clients, set up as docs/clients.md says, against the gateway. Run by `make clients`."""

import itertools
import os
import re
import socket
import subprocess

import pytest

from splitfire.text.encoder import shared_length
from splitfire.vision.files import decode

from support.image_requests import write_image_model
from support.pictures import shapes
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
# For each client: the tool that shows an image, and the argument that names the file.
IMAGE_TOOLS = {"opencode": ("read", "filePath"), "Codex": ("view_image", "path"), "pi": ("read", "path")}
# How each template's model writes its reasoning, and what it puts between text and a call.
STYLES = {"qwen3": ("<think>\n{}\n</think>\n\n", "\n"), "qwen3_coder": ("", "\n\n"), "kimi": ("{}</think>", "")}
RUNS = [("opencode", "chat"), ("opencode", "responses"), ("Codex", "responses"), ("pi", "chat"), ("pi", "responses")]


@pytest.fixture(autouse=True)
def only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("the clients must not reach a network: run `make clients`", 1)


def configure(client, api, home, url, images):
    """Writes the client's documented file under `home`, and returns its documented command."""
    page = (ROOT / "docs/clients.md").read_text()
    section = page.split(f"\n## {client}\n")[1].split("\n## ")[0]
    config, command = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)
    changes = {"http://127.0.0.1:8000": url, "32768": str(CONTEXT)} | (TO_RESPONSES if api == "responses" else {})
    if images and (row := re.search(rf"\| {client} \| `(.*)`, beside the model's `(\w+)` \|", page)):
        setting, neighbour = row.groups()
        changes[f'"{neighbour}"'] = f'{setting}, "{neighbour}"'
    path = home / re.search(r"`~/(.*)`:", section)[1]
    path.parent.mkdir(parents=True)
    path.write_text(re.sub("|".join(map(re.escape, changes)), lambda found: changes[found[0]], config))
    if client == "opencode":  # it fetches its plugin package unless that seems to be installed
        (path.parent / "node_modules").mkdir()
        (path.parent / "package-lock.json").write_text('{"packages":{"":{"dependencies":{"@opencode-ai/plugin":"*"}}}}')
    return command


class Agent:
    """A script that makes the calls, one a turn, and then answers. `turns` has each request and its answer's ids."""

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
        self.turns.append((self._server.requests[-1], tokens))
        return tokens


def run_client(client, api, server, project, *, images=False):
    """Run the client in the folder `project`, until it has given the script's answer."""
    home = project.with_name("home")
    search_path = os.pathsep.join([*(str(MODULES / folder) for folder in PROGRAMS), os.environ["PATH"]])
    env = OFFLINE | {"HOME": str(home), "PATH": search_path, "LANG": "C.UTF-8"}
    subprocess.run(["git", "init", "--quiet", project], env=env, check=True)
    command = ["timeout", "--kill-after=5", "90", "sh", "-c", configure(client, api, home, server.url, images)]
    run = subprocess.run(command, cwd=project, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    print(run.stdout, run.stderr)  # pytest shows this if the test fails
    assert run.returncode == 0 and ANSWER in run.stdout


def assert_each_prompt_extends_the_last(server, agent):
    for (request, answer), (later, _) in itertools.pairwise(agent.turns):
        if (kept := shared_length(cached := request.prompt + answer, later.prompt)) < len(cached):
            pytest.fail(f"{server.decode(cached[kept:])!r} came back as {server.decode(later.prompt[kept:])!r}")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.mark.parametrize("template", STYLES)
@pytest.mark.parametrize(("client", "api"), RUNS)
def test_a_client_reads_edits_and_answers(text_folder, project, caplog, client, api, template):
    caplog.set_level("INFO", "aiohttp.access")
    steps = STEPS[client]
    (project / "settings.py").write_text(f"{NOTE}\n{OLD}\n")

    with scripted(text_folder(template), CONTEXT) as server:
        server.script = agent = Agent(server, template, steps)
        run_client(client, api, server, project)

    assert (project / "settings.py").read_text() == f"{NOTE}\n{NEW}\n"
    assert len(agent.turns) == len(steps) + 1
    assert set(re.findall(r'"POST /v1/(\w+)\S* HTTP/1.1" (\d+)', caplog.text)) == {(api, "200")}
    for (*_, result), (earlier, _), (later, _) in zip(steps, agent.turns, agent.turns[1:], strict=False):
        assert result not in server.decode(earlier.prompt) and result in server.decode(later.prompt)
    assert_each_prompt_extends_the_last(server, agent)


@pytest.mark.parametrize("template", STYLES)
@pytest.mark.parametrize(("client", "api"), RUNS)
def test_a_client_sends_screenshots_that_stay_cached(tmp_path_factory, project, client, api, template):
    pictures = {"before.png": shapes(200, 100), "after.png": shapes(120, 120, seed=1)}
    for name, picture in pictures.items():
        picture.save(project / name)
    tool, argument = IMAGE_TOOLS[client]
    steps = [(tool, {argument: name}, "") for name in pictures]

    with scripted(write_image_model(tmp_path_factory.mktemp("model"), template), CONTEXT, images=True) as server:
        server.script = agent = Agent(server, template, steps)
        run_client(client, api, server, project, images=True)

    none, one, both = (request.images for request, _ in agent.turns)
    assert not none and [image.digest for image in one] == [both[0].digest]
    assert [decode(image.data).tobytes() for image in both] == [picture.tobytes() for picture in pictures.values()]
    if (api, template) == ("chat", "qwen3"):  # each image comes in a user message, before which reasoning is dropped
        _, second, third = (request.prompt for request, _ in agent.turns)
        assert third[: len(second)] == second and "Step 1." not in server.decode(third)
    else:
        assert_each_prompt_extends_the_last(server, agent)
