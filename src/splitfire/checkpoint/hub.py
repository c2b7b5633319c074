"""Turns MODEL into a folder, downloading it from the Hugging Face hub if it is a name there."""

import contextlib
import logging
import re
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from splitfire.checkpoint.config import ModelConfig, read_declared_config
from splitfire.checkpoint.draft import draft_files, read_draft_config
from splitfire.checkpoint.files import INDEX, indexed_shards, read_json, weight_files
from splitfire.checkpoint.manifest import MANIFEST, SUFFIX, check_copies, is_bundle
from splitfire.checkpoint.quantizers import SIDE_FILES
from splitfire.checkpoint.retry import TEMPORARY_STATUSES, http_failure, with_retries
from splitfire.checkpoint.vocabulary import tokenizer_file
from splitfire.errors import SplitfireError, first_line

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# A folder in the hub's cache. The groups are the model's name and its revision.
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$")
# Either of these says how a model's images are prepared. Earlier releases downloaded neither.
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_PROBE_S = 3.0
# Every file that serving may read, other than the weights.
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    *_PROCESSOR_FILES,
    "additional_chat_templates/tool_use.jinja",
    *SIDE_FILES,
    INDEX,
    MANIFEST,
]


def locate(model: str, draft: str | None = None) -> Path:
    """Return the model's folder, downloading the model if necessary. A `draft` that does not fit it prevents that."""
    return _checked(_folder(model) or _cached(model, _model_files) or _download(model, draft))


def locate_text(model: str) -> Path:
    """Return the model's folder, but download no weights. A gateway's machine may have no room for them."""
    return _checked(_folder(model) or _cached(model, _model_files) or _download_text(model))


def locate_draft(draft: str, target: ModelConfig) -> Path:
    """Return a draft head's folder. Its weights are downloaded if necessary, but only if it can draft for `target`."""
    folder = _folder(draft) or _cached(draft, draft_files)
    if not folder:
        log.info("Downloading %s", draft)
        folder = _fetch(draft, ["config.json", INDEX, MANIFEST])
        read_draft_config(folder, target, has_weights=False)
        folder = _fetch_weights(draft, folder)
    check_copies(folder, ["config.json", INDEX])
    return folder


def locate_bundle(name: str) -> Path:
    """Return a bundle's folder. A download includes every file, even the files that serving does not read."""
    if folder := _folder(name):
        return folder
    if not is_bundle(_fetch(name, [MANIFEST])):
        raise SplitfireError(f"{name} is not a bundle: it has no {MANIFEST}")
    return _fetch(name, ["*"])


def locate_config(model: str) -> Path:
    """Return the path of the model's config.json, downloading only configs. `model` may also be that file's path."""
    path = Path(model).expanduser()
    if path.is_file() and path.suffix == ".json":
        return path
    folder = _folder(model) or _cached(model, lambda _: []) or _fetch(model, ["config.json", *SIDE_FILES])
    return folder / "config.json"


def locate_copy(folder: Path) -> Path:
    """Return this machine's copy of another machine's model: the same path, or the same revision from the hub."""
    snapshot = _SNAPSHOT.search(folder.as_posix())
    if folder.is_dir():
        return _with_processor_files(snapshot[1].replace("--", "/"), folder) if snapshot else folder
    if not snapshot:
        raise SplitfireError(f"there is no folder {folder}: every machine needs the model at the same path")
    name = snapshot[1].replace("--", "/")
    revision = snapshot[2]
    return _fetch_weights(name, _fetch(name, _SMALL_FILES, revision))


def lacks_processor_files(folder: Path) -> bool:
    return not any((folder / name).exists() for name in _PROCESSOR_FILES)


def _checked(folder: Path) -> Path:
    """Return the folder. If it is a bundle, first check that its small files match its manifest."""
    absent = _PROCESSOR_FILES if lacks_processor_files(folder) else []  # The model then reads only text.
    check_copies(folder, [name for name in _SMALL_FILES if name not in absent])
    return folder


def _folder(name: str) -> Path | None:
    """Return the local folder with this name, or None for a hub name. Any other name is an error."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return folder.absolute()
    if folder.is_file():
        raise SplitfireError(f"{name} is a file: give the folder that holds config.json and the weights")
    if not _HUB_NAME.fullmatch(name):
        raise SplitfireError(f"there is no folder {name!r}, and that is not a hub name such as OWNER/MODEL")
    return None


def _cached(name: str, required_files: Callable[[Path], list[Path]]) -> Path | None:
    """Return the folder of an earlier download that has config.json and all of the required files, or None.

    The hub is not asked for a newer revision, which keeps start-up quick and works offline.
    """
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(SplitfireError, ValueError):
        config_path = try_to_load_from_cache(name, "config.json")
        if isinstance(config_path, str):
            folder = Path(config_path).parent
            if all(path.exists() for path in required_files(folder)):
                return _with_processor_files(name, folder)
    return None


def _with_processor_files(name: str, folder: Path) -> Path:
    """Add the settings for images to an earlier download that lacks them, if the hub is within reach."""
    if not lacks_processor_files(folder) or "vision_config" not in read_json(folder / "config.json", optional=True):
        return folder
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with contextlib.suppress(Exception):  # The model can still read text, and the gateway says how to get the files.
        # Unlike a download, this is tried only once, so that a machine without a network still starts quickly.
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=folder.name), timeout=_PROBE_S)
        _fetch(name, _PROCESSOR_FILES, folder.name)
    return folder


def _model_files(folder: Path) -> list[Path]:
    return [*weight_files(folder), *_text_files(folder)]


def _text_files(folder: Path) -> list[Path]:
    return [tokenizer_file(folder), folder / "tokenizer_config.json"]


def _download(name: str, draft: str | None) -> Path:
    log.info("Downloading %s", name)
    folder = _fetch(name, _SMALL_FILES)
    config = read_declared_config(folder / "config.json")  # refuse an unsupported model before fetching its weights
    if draft is not None:
        read_draft_config(locate_draft(draft, config), config)
    return _fetch_weights(name, folder, legacy=False)


def _download_text(name: str) -> Path:
    """Download everything but the weights, staying with the revision of any earlier download.

    Weights are downloaded last. An earlier download without them may therefore have been interrupted, and may lack the
    chat template or the stop tokens.
    """
    earlier = _cached(name, _text_files)
    revision = earlier.name if earlier else None
    return _fetch(name, _SMALL_FILES, revision)


def _fetch_weights(name: str, folder: Path, *, legacy: bool = True) -> Path:
    """Download the weights of the revision whose small files are in `folder`.

    With `legacy`, fall back to pytorch_model.bin, which is all that some draft heads have.
    """
    revision = folder.name
    shards = indexed_shards(folder) or ["model.safetensors"]
    if is_bundle(folder):
        shards = [shard + SUFFIX for shard in shards]
    _fetch(name, shards, revision)
    if legacy and not (folder / shards[0]).exists():
        return _fetch(name, ["pytorch_model.bin"], revision)
    return folder


def _fetch(name: str, files: list[str], revision: str | None = None) -> Path:
    """Download the files that match these patterns, and return their folder, which is named after the revision."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download, try_to_load_from_cache

    def count_files() -> int:
        config_path = try_to_load_from_cache(name, "config.json", revision=revision)
        return len(list(Path(config_path).parent.rglob("*"))) if isinstance(config_path, str) else 0

    try:
        if revision is None:
            # Take the commit from a downloaded file. A mirror's description of a model can name a commit that the
            # mirror has dropped.
            revision = Path(with_retries(lambda: hf_hub_download(name, "config.json"), count_files)).parent.name
        return Path(with_retries(lambda: snapshot_download(name, allow_patterns=files, revision=revision), count_files))
    except errors.GatedRepoError:
        raise SplitfireError(f"{name} is gated: accept its terms on the hub, then set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise SplitfireError(f"{name} is neither a folder nor a public hub model (set HF_TOKEN if private)") from None
    except Exception as error:  # the hub's client passes on the errors of whichever HTTP library it uses
        raise SplitfireError(f"{name} is not a folder, and downloading it failed: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    """Say why a download failed and, if the hub's answer shows it, what to do."""
    failure = http_failure(error)
    if failure and failure.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"the hub refused access (HTTP {failure.status}); set HF_TOKEN to a valid token that may read this model"
    if failure and failure.status in TEMPORARY_STATUSES:
        return f"the hub is busy or down (HTTP {failure.status}); try again later, which keeps the finished files"
    return first_line(error)
