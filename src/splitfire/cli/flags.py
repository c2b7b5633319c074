"""The flags that several commands share."""

from typing import Annotated

from typer import Option

ApiKey = Annotated[str | None, Option(envvar="SPLITFIRE_API_KEY", metavar="KEY", help="The key that clients send.")]
Context = Annotated[int | None, Option(metavar="N", help="Most tokens in a request. Default: the model's own.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, Option(help="Of the weights: auto, bfloat16, float16, float32 or float64.")]
KvMemory = Annotated[str | None, Option(metavar="SIZE", help="Memory for KV, such as 55GB or 512MiB.")]
Speculate = Annotated[str, Option(help="auto drafts tokens wherever that is faster; off never does.")]
Draft = Annotated[str | None, Option(metavar="MODEL", help="An EAGLE-3 head: a hub name or a folder.")]
