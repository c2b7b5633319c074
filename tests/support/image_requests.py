"""Requests with images, and a model folder without weights that takes them."""

import base64
import json

import tokenizers

from support.templates import template_source, write_text_model

IMAGE_NOTE = "[An image was left out here, because you can read only text.]"


def base64_of(file):
    return base64.b64encode(file).decode()


def url_of(file):
    return f"data:image/png;base64,{base64_of(file)}"


def chat_image(file):
    return {"type": "image_url", "image_url": {"url": url_of(file)}}


def parts_of(*parts, image=chat_image, text_type="text"):
    """Each of `parts` is text, or the bytes of an image file."""
    return [{"type": text_type, "text": part} if isinstance(part, str) else image(part) for part in parts]


def user(*parts, **spelling):
    return {"role": "user", "content": parts_of(*parts, **spelling)}


def write_image_model(folder, template):
    """An Idefics3 with any chat template. A square image takes 5 tiles of 4 tokens, and one twice as wide takes 3."""
    write_text_model(folder, template_source(template))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *tiles])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "idefics3",
        "text_config": json.loads((folder / "config.json").read_text()) | {"vocab_size": tokenizer.get_vocab_size()},
        "vision_config": {"image_size": 32, "patch_size": 8},
        "image_token_id": tokenizer.token_to_id("<image>"),
    }
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder
