"""A folder's tokenizer in the form of `tokenizer.json`. Kimi's comes as tiktoken's ranks, and is converted."""

import base64
import json
from pathlib import Path

from splitfire.checkpoint.files import read_json, read_text
from splitfire.errors import SplitfireError

# Byte-level BPE spells each byte as a printable character: itself if it is one, else the next free one from 256.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF |= {chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}

_RESERVED = 256  # ids after the ranks
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{{L}}\p{{N}}]?{}(?i:'s|'t|'re|'ve|'m|'ll|'d)?".format
KIMI_PATTERN = "|".join(
    [
        *(r"[\p{Han}]+", _WORD(f"{_UPPER}*{_LOWER}+"), _WORD(f"{_UPPER}+{_LOWER}*"), r"\p{N}{1,3}"),
        *(r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)


def tokenizer_file(folder: Path) -> Path:
    usual, ranks = folder / "tokenizer.json", folder / "tiktoken.model"
    return ranks if ranks.exists() and not usual.exists() else usual


def tokenizer_source(folder: Path) -> str:
    path = tokenizer_file(folder)
    return read_text(path) if path.suffix == ".json" else _from_ranks(path)


def _from_ranks(path: Path) -> str:
    ranks, spelling = _read_ranks(path), {byte: letter for letter, byte in BYTE_OF.items()}
    vocab = {token.decode("latin-1").translate(spelling): rank for token, rank in ranks.items()}
    # tiktoken joins whichever neighbours make the token of lowest rank, so every way to make a token is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    named = read_json(path.with_name("tokenizer_config.json")).get("added_tokens_decoder")
    added = []
    for number in range(len(vocab), len(vocab) + _RESERVED):
        entry = named.get(str(number)) if isinstance(named, dict) else None
        entry = entry if isinstance(entry, dict) else {}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        content = entry.get("content", f"<|reserved_token_{number}|>")
        added.append({"id": number, "content": content, "special": bool(entry.get("special", True)), **flags})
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


def _read_ranks(path: Path) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise SplitfireError(f"{path}, line {number}: it should be a token in base64, then its rank") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise SplitfireError(f"{path} is incomplete: it should rank every byte, and leave no rank out")
    return ranks
