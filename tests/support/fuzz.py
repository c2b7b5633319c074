"""Seeded cases, and ways to damage text, bytes and JSON values.

`FUZZ_SECONDS=N` runs each fuzzer for that long instead of for its few cases, from `FUZZ_SEED` on. A failure names its
seed, which `FUZZ_SEED` repeats.
"""

import copy
import itertools
import os
import random
import time
from collections import Counter

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 7, 2**31, 2**32, 2**63, 2**64 - 1, -(2**63), 0.5, -0.0, 1e308),
    *(float("nan"), float("inf"), "", "a", "0", "é🙂", "\0", "../a", "/", ".", "x" * 300),
    *([], [[]], [0], [None], ["a"], {}, {"": {}}, {"a": 1}),
]
_ODD_BYTES = [b"\0", b"\xff" * 4, b"\x7f\xff\xff\xff", b"\xdd\x7f\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\xc1"]
_ODD_BYTES += [b"\xdb\xff\xff\xff\xff", b"\xc9\xff\xff\xff\xff\0", b"\x91" * 2000, b"[" * 2000, b"9" * 5000, b"\\ud800"]


def fuzz(case, count, *outcomes):
    """`case` takes a random generator and names what came of it. Each of `outcomes` has to come up."""
    first, seconds = int(os.environ.get("FUZZ_SEED", 0)), float(os.environ.get("FUZZ_SECONDS", 0))
    seen, deadline_s = Counter(), time.monotonic() + seconds
    for seed in itertools.count(first):
        try:
            seen[case(random.Random(seed))] += 1
        except BaseException as error:
            error.add_note(f"FUZZ_SEED={seed}")
            raise
        if seen.total() >= count and time.monotonic() >= deadline_s:
            break
    print(f"{seen.total()} cases: {dict(seen)}")
    assert first or seen.keys() >= set(outcomes)


def splice(rng, whole, parts):
    """Text or bytes, with a few stretches cut out, repeated, or replaced by one of `parts`."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randint(0, len(whole))
        end = start + rng.choice([0, 0, 1, 1, 2, 8, 40, len(whole)])
        whole = whole[:start] + rng.choice([whole[:0], whole[start:end] * 2, *rng.choices(parts, k=3)]) + whole[end:]
    return whole


def damage(rng, data):
    if not data or rng.random() < 0.5:
        return splice(rng, data, [rng.randbytes(1), rng.randbytes(4), *_ODD_BYTES])
    place = rng.randrange(rng.choice([len(data), min(len(data), 64)]))
    return data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]


def mutate(rng, value):
    """A copy of a JSON value, with a few of its parts left out, repeated, nudged or replaced."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 2, 3])):
        places = list(_places(root))
        (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
        old, how = holder[key], rng.randrange(6)
        if how == 0 and holder is not root:
            del holder[key]
        elif how == 1 and isinstance(holder, list) and holder is not root:
            holder.insert(key, copy.deepcopy(old))
        elif how <= 2 and type(old) is int and abs(old) < 2**62:
            holder[key] = rng.choice([old - 1, old + 1, 2 * old, -old])
        else:
            holder[key] = copy.deepcopy(other[other_key] if how == 3 else rng.choice(ODD_VALUES))
    return root[0]


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
