"""Model folders as people save and break them, their identity, and the memory plan's refusals."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from splitfire import SplitfireError
from splitfire.api.job import Job, Options
from splitfire.checkpoint import identity
from splitfire.checkpoint.config import read_model_config
from splitfire.checkpoint.files import INDEX
from splitfire.checkpoint.hub import locate
from splitfire.engine.memory import plan_memory
from splitfire.engine.tuning import Tuning
from splitfire.gateway.misses import Turns
from splitfire.gateway.prepare import prepare
from splitfire.kv.spec import KvPart, KvSpec
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.protocol.messages import Identity, WorkerOptions
from splitfire.sizes import parse_size
from splitfire.text.conversation import Conversation, Message
from splitfire.text.model import TextModel
from splitfire.training.prompts import _read

from support.checkpoints import TEMPLATE, edit_json, write_checkpoint
from support.engines import make_engine, make_kernels
from support.heads import write_head

LONG_NAME = json.dumps({"weight_map": {"a": "x" * 300}})


def config(**values):
    return lambda folder: edit_json(folder / "config.json", **values)


def write(name, data):
    return lambda folder: (folder / name).write_bytes(data)


def delete(name):
    return lambda folder: (folder / name).unlink()


def edit_weights(change):
    def edit(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return edit


def lose_a_shard(folder):
    (folder / "model.safetensors").unlink()
    min(write_checkpoint(folder, shard_size="100KB").glob("*.safetensors")).unlink()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (delete("config.json"), "has no config.json"),
        (delete("tokenizer.json"), "has no tokenizer.json"),
        (delete("model.safetensors"), "no .safetensors weights"),
        (lose_a_shard, r"shard model-00001-of-\d+.safetensors is missing"),
        (write("config.json", b'{\n"a": 1,\n}'), r"config.json is not valid JSON.*line 3"),
        (write("config.json", b"[]"), "should hold a JSON object"),
        (write("config.json", b'{\n"a": "\xe9"}'), r"not UTF-8 text \(line 2\)"),
        (write("config.json", b"[" * 9999), "nested too deeply"),
        (write("tokenizer_config.json", b'{"bos_token": "\\ud83d"}'), "half of a character"),
        (config(rope_scaling={"type": "yarn", "factor": float("inf")}), "rope.factor"),
        (write("tokenizer.json", b"{}"), "is not a tokenizer"),
        (write("generation_config.json", b'{"top_p": 3}'), "generation_config.json.*top_p"),
        (write("chat_template.jinja", b"\n{% if %}"), "template.*line 2"),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / INDEX).write_text(LONG_NAME),
            "shard x+ is miss",
        ),
        (write("model.safetensors", b"version https://git-lfs"), "damaged or incomplete"),
        (lambda folder: os.truncate(folder / "model.safetensors", 50_000), "damaged or incomplete"),
        (config(model_type="gpt2"), "'gpt2' is not supported"),
        (config(remove=["hidden_size"]), "hidden_size"),
        (config(num_attention_heads=0), "num_attention_heads"),
        (config(num_key_value_heads=3), "multiple of num_key_value_heads"),
        (config(intermediate_size=96), r"gate_proj.weight has shape \(100, 72\)"),
        (config(num_hidden_layers=3), "model.layers.2.* is missing"),
        (config(rope_parameters={"rope_type": "longrope"}), "RoPE type 'longrope'"),
        (config(rope_scaling={"type": "llama3", "factor": 8}), "needs low_freq_factor"),
        (config(quantization_config={}), "quant_method '' in quantization_config is not supported"),
        (config(hidden_act="gelu"), "gelu"),
        (config(use_sliding_window=True, sliding_window=64), "sliding-window"),
        (edit_weights(lambda tensors: tensors.pop("lm_head.weight")), "lm_head.weight is missing"),
        (edit_weights(lambda tensors: tensors.update({"model.norm.weight": torch.ones(72).char()})), "is I8"),
    ],
)
def test_a_bad_folder_is_refused_in_one_line(folder, damage, cause):
    damage(folder)
    with pytest.raises(SplitfireError, match=cause) as caught:
        TextModel(folder)
        make_engine(folder, make_kernels("torch", torch.float32))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same_and_keep_their_identity(tiny, folder, tmp_path, encoding):
    def identities():
        return identity.fingerprint(folder), identity.tokenizer_fingerprint(folder), identity.draft_fingerprint(head)

    write_head(head := tmp_path / "head", "speculators")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    before = identities()
    for path in [*tmp_path.glob("*/*.json"), folder / "chat_template.jinja"]:
        text = path.read_text().replace(",\n", ",\n\n\t") if path.suffix == ".json" else path.read_text()
        path.write_text(f"\n\n{text}\n \n\n", encoding=encoding, newline="\r\n")
    assert identities() == before
    job = Job([Conversation([Message("user", "hi")])], Options())
    assert (
        prepare(job, TextModel(folder), Turns(), 99).prompt_ids == prepare(job, TextModel(tiny), Turns(), 99).prompt_ids
    )
    assert read_model_config(folder) == read_model_config(tiny)


def test_sampling_defaults_come_from_the_generation_config(folder):
    def prepared(**options):
        return prepare(Job(["hi"], Options(**options)), TextModel(folder), Turns(), 99).requests[0]

    edit_json(folder / "generation_config.json", temperature=0.6, top_k=20, repetition_penalty=1.05, max_new_tokens=7)
    request = prepared(top_p=0.5)
    assert (request.sampling.temperature, request.sampling.top_k, request.sampling.top_p) == (0.6, 20, 0.5)
    assert (request.sampling.repetition_penalty, request.max_tokens) == (1.05, 7)
    assert prepared(temperature=0, top_k=-1).sampling.top_k == 0
    edit_json(folder / "generation_config.json", do_sample=False)
    assert (prepared().sampling.temperature, prepared(temperature=1).sampling.temperature) == (0, 1)


def test_identity_follows_content_not_names(tiny, folder):
    original = identity.fingerprint(folder)
    assert original == identity.fingerprint(tiny)
    path = folder / "model.safetensors"
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))  # a fine-tune: same name, header, size and date
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    tuned = identity.fingerprint(folder)
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    assert len({original, tuned, identity.fingerprint(folder)}) == 3


def test_a_models_identity_is_the_same_in_every_release(tmp_path):
    """Disk caches are found by it."""
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama"} | dict(zip(sizes, (9, 8, 7, 2, 1), strict=True)))
    )
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    config = (
        '{"hidden_size":8,"intermediate_size":7,"max_position_embeddings":2048,"model_type":"llama",'
        '"num_attention_heads":1,"num_hidden_layers":2,"rope":{"original_max_position_embeddings":2048},"vocab_size":9}'
    )
    described = f'[{config},["{hashlib.sha256(b"weights").hexdigest()}"]]'
    assert identity.fingerprint(tmp_path) == hashlib.sha256(described.encode()).hexdigest()


def test_a_heads_identity_is_the_same_in_every_release_and_follows_its_content(tmp_path):
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text('{\n  "b": 1e-05,\n  "a": [\n    1\n  ]\n}\n')
    weights.write_bytes(b"weights")
    digests = "".join(hashlib.sha256(path.read_bytes()).hexdigest() for path in (config, weights))
    assert (original := identity.draft_fingerprint(tmp_path)) == hashlib.sha256(digests.encode()).hexdigest()
    edit_json(config, a=[2])
    configured = identity.draft_fingerprint(tmp_path)
    weights.write_bytes(b"retrained")
    assert len({original, configured, identity.draft_fingerprint(tmp_path)}) == 3


def test_a_tokenizers_identity_follows_the_blanks_within_its_tokens(tmp_path):
    def digest(name, text):
        (tmp_path / name).write_text(text)
        return identity.tokenizer_fingerprint(tmp_path)

    ranks = partial(digest, "tiktoken.model")
    assert ranks("YQ== 0\nYg== 1\n") == ranks("\ufeffYQ== 0 \r\n\r\nYg== 1") != ranks("YQ== 1\nYg== 0\n")
    assert digest("tokenizer.json", '{"a b": 0}') != digest("tokenizer.json", '{"a  b": 0}')


def test_stored_pages_miss_under_another_dtype_page_size_or_head():
    spec = KvSpec((KvPart("gqa", 2, 2, 16, range(2)),), 32, torch.float16, False)
    fleet = Identity("weights", "tokenizer", "", "bfloat16", spec.layout)
    layouts = [dataclasses.replace(spec, **change).layout for change in ({"page_size": 64}, {"dtype": torch.bfloat16})]
    changes = [{}, {"weights": "tuned"}, {"draft": "head"}, {"dtype": "float16"}, *({"kv_layout": x} for x in layouts)]
    assert len({replace(fleet, **change).space for change in changes}) == 6


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"\r\n[\r\n{}]", "line 2: no conversation; each line should be"),
        (b'LINE\r\n\r\n{"messages": [}', "line 3: It is not valid JSON"),
        (b'LINE\n{"messages": "caf\xe9"}', r"not UTF-8 text \(line 2\)"),
        (b"\xef\xbb\xbfLINE\r\n \r\n\xef\xbb\xbfLINE\r", None),  # two files, joined
    ],
)
def test_training_data_reads_as_clean_data_does_or_names_its_line(text_folder, tmp_path, text, cause):
    def read(data):
        (path := tmp_path / "data").write_bytes(data.replace(b"LINE", line))
        return _read(path, SimpleNamespace(temperature=0, max_tokens=9), TextModel(text_folder("plain")), 99)

    line = '{"messages": [{"role": "user", "content": "é\u2028"}]}'.encode()
    with pytest.raises(SplitfireError, match=cause) if cause else contextlib.nullcontext():
        assert read(text) == read(b"LINE")


def test_weights_are_hashed_once_and_hub_downloads_never(real, tmp_path, monkeypatch):
    copy = shutil.copytree(real, tmp_path / "copy")
    hashed = identity.fingerprint(copy)
    monkeypatch.delattr(identity.hashlib, "file_digest")
    assert identity.fingerprint(copy) == identity.fingerprint(real) == hashed


@pytest.mark.parametrize(
    ("name", "cause"), [("/no/such/folder", "no folder"), ("", "no folder"), (__file__, "is a file")]
)
def test_a_bad_model_name(name, cause):
    with pytest.raises(SplitfireError, match=cause):
        locate(name)


def test_sizes():
    assert [parse_size(text, "") for text in ("55GB", "512MiB", "1.5 kb", "7")] == [55 * 10**9, 2**29, 1500, 7]


def plan(folder, free=1 << 34, **options):
    model = build_model(Builder(make_kernels("torch", torch.bfloat16)), read_model_config(folder))
    return plan_memory([model], Tuning(8, 64, 1), WorkerOptions(**options), [free])


def test_the_context_shrinks_to_the_kv_memory_unless_it_was_asked_for(tiny):
    assert plan(tiny).capacity.context == 512
    assert plan(tiny, kv_bytes=128 * 256).capacity.context == 128  # 256 bytes a token
    with pytest.raises(SplitfireError, match="holds 128 tokens but --context is 200"):
        plan(tiny, kv_bytes=128 * 256, context=200)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context": 513}, "the model's is 512"),
        ({"kv_bytes": 10}, "raise --kv-memory"),
        ({"kv_bytes": 1 << 40}, "--kv-memory is more than"),
        ({"free": 1000}, "the model needs"),
    ],
)
def test_impossible_plans(tiny, options, cause):
    with pytest.raises(SplitfireError, match=cause):
        plan(tiny, **options)
