"""Derives the tables' sizes and the simplified vocabulary of DeepSeek-V4.1's n-gram hash.

The checkpoint stores neither, and the model was trained with exactly these values.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from tokenizers import Regex, Tokenizer, normalizers

from splitfire.checkpoint.vocabulary import tokenizer_file, tokenizer_source
from splitfire.errors import SplitfireError, first_line

_SIMPLIFY = normalizers.Sequence(
    [
        normalizers.NFKC(),
        normalizers.NFD(),
        normalizers.StripAccents(),
        normalizers.Lowercase(),
        normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
    ]
)
_STRIP = normalizers.Strip()


@lru_cache(maxsize=8)
def bucket_counts(least: int, layers: int, heads: int) -> list[list[int]]:
    """Return the rows that each head has in each layer's table. They are the successive primes from `least` on."""
    primes = _primes_from(least)
    return [list(itertools.islice(primes, heads)) for _ in range(layers)]


def compressed_ids(folder: Path, vocab_size: int, compressed_vocab_size: int) -> list[int]:
    """Return an id for each token, shared by the tokens that differ only in case, accents or spacing."""
    try:
        tokenizer = Tokenizer.from_str(tokenizer_source(folder))
    except SplitfireError:
        raise
    except Exception as error:  # the library raises nothing more specific
        raise SplitfireError(f"{tokenizer_file(folder)} is not a tokenizer: {first_line(error)}") from None
    numbers: dict[str, int] = {}
    ids = [
        numbers.setdefault(_simple_form(tokenizer, token), len(numbers)) for token in range(tokenizer.get_vocab_size())
    ]
    if len(ids) > vocab_size or len(numbers) != compressed_vocab_size:
        raise SplitfireError(
            f"{tokenizer_file(folder)} has {len(ids):,} tokens in {len(numbers):,} simplified forms, but the n-gram "
            f"tables were made for {vocab_size:,} in {compressed_vocab_size:,}: use the model's published tokenizer"
        )
    return ids + [0] * (vocab_size - len(ids))  # an embedding may have more rows than there are tokens


def _simple_form(tokenizer: Tokenizer, token: int) -> str:
    text: str = tokenizer.decode([token], skip_special_tokens=False)
    if "\ufffd" in text:  # the token has only a part of some character
        return str(tokenizer.id_to_token(token))
    simple = _SIMPLIFY.normalize_str(text)
    if simple == " ":
        return " "
    # The publisher's code uses this private character as a stand-in for a space, and so turns any real one into that.
    return str(_STRIP.normalize_str(simple).replace("\ue000", " ") or text)


def _primes_from(least: int) -> Iterator[int]:
    for number in itertools.count(max(2, least)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number
