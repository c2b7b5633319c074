"""Defines and checks the flags that several commands share."""

import os
from typing import Annotated

from typer import Argument, Option

from splitfire.errors import SplitfireError

# The environment variable that can be set in place of each secret flag.
_VARIABLES = {"--api-key": "SPLITFIRE_API_KEY", "--secret": "SPLITFIRE_SECRET"}

Model = Annotated[str, Argument(metavar="MODEL", help="A Hugging Face hub name or a folder.")]
LanguageModelOnly = Annotated[
    bool, Option("--language-model-only", help="Leave out the model's vision tower, and read no images.")
]

# Flags for a gateway.
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 picks a free port.")]
ApiKey = Annotated[str | None, Option(envvar=_VARIABLES["--api-key"], metavar="KEY", help="The key that clients send.")]
KeyFile = Annotated[
    str | None, Option(metavar="FILE", help="More keys, each with its own cache and usage: NAME SECRET on each line.")
]
Name = Annotated[
    list[str] | None, Option(help="The model's name in the API. Repeat it for more names. Default: MODEL.")
]
TokenReuse = Annotated[bool, Option(help="Keep earlier turns' token ids instead of tokenising again.")]
MaxRequests = Annotated[
    int | None, Option(min=1, metavar="N", help="Most requests running and queued. Default: 4096 for each worker.")
]
DrainSeconds = Annotated[int, Option(min=0, max=86400, metavar="N", help="How long open requests get after SIGTERM.")]
DrainDelaySeconds = Annotated[
    int, Option(min=0, max=3600, metavar="N", help="How long after SIGTERM it still takes requests, while not ready.")
]
GatewayProcesses = Annotated[
    int, Option(min=1, max=64, metavar="N", help="Processes that share the HTTP port, to use that many cores.")
]
OtlpTracesEndpoint = Annotated[
    str | None, Option(metavar="URL", help="Send OpenTelemetry spans to this collector, over OTLP/HTTP.")
]
AllowedMediaDomains = Annotated[
    list[str] | None,
    Option(metavar="HOST", help="Fetch images' URLs from this host. Repeat it for more. Default: only data URLs."),
]
Secret = Annotated[
    str | None,
    Option(envvar=_VARIABLES["--secret"], help="Shared by a gateway and its workers; needed beyond loopback."),
]
SslCertfile = Annotated[str | None, Option(metavar="FILE", help="Serve over TLS, with this PEM certificate chain.")]
SslKeyfile = Annotated[str | None, Option(metavar="FILE", help="That certificate's private key, if it is kept apart.")]

# Flags for a worker.
Context = Annotated[int | None, Option(metavar="N", help="Most tokens in a request. Default: the model's own.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, Option(help="The weights' dtype: auto, bfloat16, float16, float32 or float64.")]
Weights = Annotated[
    str, Option(help="dense, lossless (the same BF16 values in a quarter less memory) or auto (lossless if needed).")
]
KvDtype = Annotated[str, Option(help="auto, or fp8 to hold nearly twice the tokens in KV with a little error.")]
KvMemory = Annotated[str | None, Option(metavar="SIZE", help="Each worker's memory for KV, such as 55GB or 512MiB.")]
Speculate = Annotated[str, Option(help="auto drafts tokens wherever that is faster; off never does.")]
Draft = Annotated[str | None, Option(metavar="MODEL", help="An EAGLE-3 head: a hub name or a folder.")]
StepTokens = Annotated[
    int | None, Option(min=1, max=1 << 20, metavar="N", help="Most tokens in a step, and so in a chunk of a prompt.")
]
Tp = Annotated[int | None, Option(min=1, metavar="N", help="Ranks that slice each layer: tensor parallelism.")]
Pp = Annotated[int | None, Option(min=1, metavar="N", help="Stages that hold a run of layers: pipeline parallelism.")]
Ep = Annotated[int | None, Option(min=1, metavar="N", help="Ranks of a stage with whole experts: expert parallelism.")]
Dp = Annotated[
    int | None, Option(min=1, metavar="N", help="Replicas of attention that share the experts: data parallelism.")
]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Place the ranks on the Ray cluster there, or `auto`.")]
Transport = Annotated[str, Option(help="How KV moves between workers: auto (CUDA IPC or TCP), tcp or mooncake.")]
HostCache = Annotated[str | None, Option(metavar="SIZE", help="Each worker's host memory for KV that is evicted.")]
DiskCache = Annotated[str | None, Option(metavar="DIR", help="Keep KV there too, for other workers and later runs.")]
DiskCacheSize = Annotated[str | None, Option(metavar="SIZE", help="The disk cache's size limit. Default: 20GB.")]
MooncakeStore = Annotated[str | None, Option(metavar="ADDRESS", help="Share KV through the Mooncake master there.")]
MooncakeMemory = Annotated[
    str | None, Option(metavar="SIZE", help="Host memory that each worker gives to that store. Default: 1GiB.")
]
MooncakeSsd = Annotated[str | None, Option(metavar="DIR", help="Where the store may offload that memory.")]


def model_names(names: list[str] | None, model: str) -> list[str]:
    """Return the names that the API answers to, with the main name first."""
    return [name for name in names or () if name] or [model]


def media_hosts(hosts: list[str] | None) -> list[str]:
    """Check the values of --allowed-media-domains, so that a mistake shows before the model is downloaded."""
    if hosts:
        from splitfire.gateway.requests.image_urls import parse_hosts  # This import is slow.

        parse_hosts(hosts)
    return hosts or []


def check_not_blank(flag: str, value: str | None) -> None:
    if value is not None and not value.strip():
        raise SplitfireError(f"{flag} is empty: give one, or leave the flag out to do without")


def clean_secret(flag: str, secret: str | None) -> str | None:
    """Strip the whitespace around a secret, and refuse control characters inside it.

    A file of environment variables that was saved on Windows leaves a carriage return after each value.
    """
    if secret is None:
        return None
    secret = secret.strip()
    if not secret.isprintable():
        raise SplitfireError(f"{flag} holds a line break or another control character")
    return secret


def server_secret(flag: str, secret: str | None) -> str | None:
    """Clean a secret that protects a server, and refuse an empty secret.

    An empty environment variable is most likely a mistake, and must not leave the server open.
    """
    variable = _VARIABLES[flag]
    if secret is None and os.environ.get(variable) == "":
        raise SplitfireError(f"{variable} is empty: give it a value, or unset it to do without")
    check_not_blank(flag, secret)
    return clean_secret(flag, secret)
