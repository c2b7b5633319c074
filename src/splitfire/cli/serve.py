"""`splitfire serve`."""

import socket
from typing import Annotated

from typer import Argument, Option

from splitfire.cli import flags
from splitfire.errors import SplitfireError
from splitfire.gateway.process import WorkerProcess, worker_options


def serve(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face hub name or a folder.")],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: flags.ApiKey = None,
    name: Annotated[str | None, Option(help="The model's name in the API. Default: MODEL.")] = None,
    context: flags.Context = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    kv_memory: flags.KvMemory = None,
    speculate: flags.Speculate = "auto",
    draft: flags.Draft = None,
    token_reuse: Annotated[bool, Option(help="Keep earlier turns' token ids instead of tokenising again.")] = True,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs."""
    options = worker_options(device, dtype, context, kv_memory, speculate, draft)
    if api_key is not None and not api_key.strip():
        raise SplitfireError("--api-key is empty: give a key, or leave the flag out to serve without one")
    listener = _bind(host, port)
    process = WorkerProcess()  # first, so that it imports torch while this process does the rest
    try:
        import uvloop

        from splitfire.checkpoint.hub import locate
        from splitfire.gateway.server import run_server
        from splitfire.gateway.service import Gateway
        from splitfire.text.model import TextModel

        text_model = TextModel(locate(model), token_reuse=token_reuse)

        async def run() -> None:
            gateway = await Gateway.start(name or model, text_model, process, options)
            await run_server(gateway, process, listener, api_key)

        uvloop.run(run())
    finally:
        process.stop()


def _bind(host: str, port: int) -> socket.socket:
    """Claim the port now, so that a busy one is reported before the model loads. Listening starts when ready."""
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        reason = getattr(error, "strerror", error)
        raise SplitfireError(f"cannot listen on {host} port {port}: {reason}; change --host or --port") from None
    return listener
