"""Reads a folder's tokenizer in the form of tokenizer.json. Kimi's comes as tiktoken's ranks, and is converted."""

import base64
import json
from pathlib import Path
from typing import Any

from splitfire.checkpoint.files import read_json, read_text
from splitfire.errors import SplitfireError

# Byte-level BPE spells each byte as a printable character. A printable byte stands for itself, and the other bytes
# take the code points from 256 upward, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF |= {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}

_RESERVED = 256  # how many ids follow the ranked tokens, for special tokens
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# Kimi's tokenizer splits text with this pattern before it applies BPE.
KIMI_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


def tokenizer_file(folder: Path) -> Path:
    """Return the path of tokenizer.json, or of tiktoken.model if the folder has only that file."""
    json_file = folder / "tokenizer.json"
    ranks_file = folder / "tiktoken.model"
    return ranks_file if ranks_file.exists() and not json_file.exists() else json_file


def tokenizer_source(folder: Path) -> str:
    """Return the folder's tokenizer as the text of a tokenizer.json."""
    path = tokenizer_file(folder)
    return read_text(path) if path.suffix == ".json" else _from_ranks(path)


def grammar_tokenizer_source(folder: Path) -> str:
    """Like `tokenizer_source`, for llguidance, which lets any text contain a token that it does not take for special.

    It takes an added token in angle brackets for special. The marker of DeepSeek's calls has none, so it is flagged.
    """
    source = tokenizer_source(folder)
    if "DSML" not in source:
        return source
    tokenizer = json.loads(source)
    for added in tokenizer.get("added_tokens", []):
        if added["content"] == "\uff5cDSML\uff5c":
            added["special"] = True
    return json.dumps(tokenizer)


def _from_ranks(path: Path) -> str:
    """Convert tiktoken's ranks to the text of a tokenizer.json."""
    ranks = _read_ranks(path)
    spelling = {byte: letter for letter, byte in BYTE_OF.items()}
    vocab = {token.decode("latin-1").translate(spelling): rank for token, rank in ranks.items()}
    # tiktoken joins whichever neighbours make the token of lowest rank, so every way to make a token is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    added = _added_tokens(path.with_name("tokenizer_config.json"), first_id=len(vocab))
    split = {"type": "Split", "pattern": {"Regex": KIMI_PATTERN}, "behavior": "Isolated", "invert": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": added,
            "normalizer": None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
            "decoder": byte_level,
            "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": merges},
        }
    )


def _added_tokens(config_path: Path, first_id: int) -> list[dict[str, Any]]:
    """Return an entry of `added_tokens` for each reserved id, with a placeholder where the config names no token."""
    named = read_json(config_path).get("added_tokens_decoder")
    if not isinstance(named, dict):
        named = {}
    added = []
    for token_id in range(first_id, first_id + _RESERVED):
        entry = named.get(str(token_id))
        if not isinstance(entry, dict):
            entry = {}
        added.append(
            {
                "id": token_id,
                "content": entry.get("content", f"<|reserved_token_{token_id}|>"),
                "special": bool(entry.get("special", True)),
                "single_word": False,
                "lstrip": False,
                "rstrip": False,
                "normalized": False,
            }
        )
    return added


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Return each token's rank, which is also its id, from a tiktoken.model."""
    ranks = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise SplitfireError(f"{path}, line {number}: it should be a token in base64, then its rank") from None
    has_every_rank = sorted(ranks.values()) == list(range(len(ranks)))
    has_every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not (has_every_rank and has_every_byte):
        raise SplitfireError(f"{path} is incomplete: it should rank every byte, and leave no rank out")
    return ranks
