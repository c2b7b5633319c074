"""Tiny checkpoints with vision towers, and what transformers makes of a conversation that has images."""

import hashlib
import io
from functools import cache
from itertools import groupby

import torch
import transformers
from PIL import Image as Pillow
from tokenizers import Tokenizer

from splitfire.protocol.request import Image
from splitfire.vision.read import read_vision

from support.checkpoints import BOS, EOS, VOCAB, tiny_tokenizer

VISION_VOCAB = VOCAB + 48  # the text's tokens, and then room for the control tokens of images
TEXT_SIZES = {
    "vocab_size": VISION_VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


def template_with(marker):
    return (
        "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + marker + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
        "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )


def tokenizer_with(control_tokens, **named):
    tokenizer = Tokenizer.from_str(tiny_tokenizer().to_str())
    spare = [f"<|spare_{index}|>" for index in range(VISION_VOCAB - VOCAB - len(control_tokens))]
    tokenizer.add_special_tokens([*control_tokens, *spare])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|begin|>", eos_token="<|end|>", **named
    )


def write_with_processor(folder, config, processor):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name and "bias" not in name), std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def write_idefics3(folder):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
    tokenizer = tokenizer_with(["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles])
    tower = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.Idefics3Config(
        text_config=TEXT_SIZES | {"model_type": "llama"},
        vision_config=tower | {"image_size": 32, "patch_size": 8},
        image_token_id=VOCAB,
        pad_token_id=None,
    )
    preprocessor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(preprocessor, tokenizer, 4, chat_template=template_with("<image>"))
    return write_with_processor(folder, config, processor)


# Each writer's model gives an image of about 100 x 40 pixels from 9 to 30 tokens, which the binding test relies on.
VISION_MODELS = {"idefics3": write_idefics3}


@cache
def vision_oracle(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    return model, transformers.AutoProcessor.from_pretrained(folder)


def oracle_inputs(folder, parts):
    """transformers' inputs for one user turn. A part is text, or the bytes of an image file."""
    processor = vision_oracle(folder)[1]
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    pictures = [Pillow.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
    return processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")


@torch.no_grad()
def oracle_logits_with_images(folder, inputs, generated):
    """[tokens, vocabulary]: what transformers predicts after each token of the prompt and of `generated`."""
    more = torch.tensor([generated], dtype=torch.int64)
    appended = {"input_ids": more, "attention_mask": torch.ones_like(more), "mm_token_type_ids": torch.zeros_like(more)}
    longer = {key: torch.cat([inputs[key], values], dim=1) for key, values in appended.items() if key in inputs}
    return vision_oracle(folder)[0](**dict(inputs) | longer).logits[0]


def images_in(folder, prompt, files):
    """The `Request.images` of a prompt that has the placeholders of those files."""
    vision = read_vision(folder / "config.json")
    places = [position for position, token in enumerate(prompt) if token == vision.token_id]
    images = []
    for file in files:
        layout = vision.layout(*Pillow.open(io.BytesIO(file)).size)
        own, places = places[: layout.tokens], places[layout.tokens :]
        runs = [list(run) for _, run in groupby(enumerate(own), lambda pair: pair[1] - pair[0])]
        runs = [(run[0][1], len(run)) for run in runs]
        images.append(Image(hashlib.sha256(file).digest(), file, runs, layout.columns, f"files[{len(images)}]"))
    assert not places
    return images
