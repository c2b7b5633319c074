"""Tiny checkpoints with vision towers, and what transformers makes of a conversation that has images."""

import hashlib
import io
from functools import cache, partial
from itertools import groupby

import torch
import transformers
from PIL import Image as Pillow
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from splitfire.protocol.request import Image
from splitfire.vision.read import read_vision

from support.checkpoints import BOS, EOS, VOCAB, tiny_tokenizer
from support.hybrids import FULL, GEMMA, QWEN, QWEN_EXPERTS, SLIDING
from support.large import KIMI, LLAMA4
from support.processors import image_processor_class, load_processor, make_processor, save_processor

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
TOWER_SIZES = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4}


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


def write_with_processor(folder, config, processor, **saving):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name and "bias" not in name), std=0.2)
        if name.endswith("A_log"):  # some heads remember for hundreds of tokens, so that a wrong state shows
            parameter.data = torch.linspace(-6, 0, len(parameter))
        elif "qwen" in config.model_type and "language_model" in name and "norm" in name and "linear_attn" not in name:
            parameter.data -= 1  # these norms add 1 to their weights
    for name, buffer in model.named_buffers():
        if name.endswith(("std_bias", "std_scale")):
            buffer.normal_(mean=1, std=0.5)
    model.save_pretrained(folder, **saving)
    save_processor(processor, folder)
    return folder


def write_idefics3(folder):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
    tokenizer = tokenizer_with(["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles])
    config = transformers.Idefics3Config(
        text_config=TEXT_SIZES | {"model_type": "llama"},
        vision_config=TOWER_SIZES | {"image_size": 32, "patch_size": 8},
        image_token_id=VOCAB,
        pad_token_id=None,
    )
    preprocessor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(preprocessor, tokenizer, 4, chat_template=template_with("<image>"))
    return write_with_processor(folder, config, processor)


def write_qwen(folder, model_type="qwen3_5", text=QWEN):
    tokenizer = tokenizer_with(["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"])
    # The frequencies are high enough for each axis to matter, and the columns run out of theirs first.
    rope = {"rope_theta": 20.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True}
    tower = {"hidden_size": 48, "intermediate_size": 72, "depth": 2, "num_heads": 4, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=TEXT_SIZES | text | {"rope_parameters": rope | {"rope_type": "default"}},
        vision_config=tower | {"patch_size": 8, "num_position_embeddings": 49},
        image_token_id=VOCAB,
        video_token_id=VOCAB + 1,
    )
    preprocessor = image_processor_class(model_type)(
        size={"shortest_edge": 6 * 16**2, "longest_edge": 30 * 16**2}, patch_size=8
    )
    template = template_with("<|vision_start|><|image_pad|><|vision_end|>")
    return write_with_processor(
        folder, config, make_processor(model_type, preprocessor, tokenizer, chat_template=template)
    )


def write_gemma(folder):
    named = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    named |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tokenizer = tokenizer_with([*named.values(), "<|video|>"], extra_special_tokens=named)
    # The window is shorter than most images.
    windows = {"sliding_window": 16, "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
    config = transformers.Gemma4Config(
        text_config=TEXT_SIZES | GEMMA | windows | {"use_bidirectional_attention": "vision", "pad_token_id": 0},
        vision_config=TOWER_SIZES
        | {
            "num_key_value_heads": 4,
            "head_dim": 12,
            "patch_size": 4,
            "position_embedding_size": 99,
            "standardize": True,
        },
        image_token_id=VOCAB,
    )
    preprocessor = image_processor_class("gemma4")(patch_size=4, max_soft_tokens=20)
    processor = make_processor("gemma4", preprocessor, tokenizer, chat_template=template_with("<|image|>"))
    return write_with_processor(folder, config, processor)


def write_kimi(folder, **saving):
    tokenizer = tokenizer_with(["<|media_pad|>", "<|media_begin|>", "<|media_content|>", "<|media_end|>"])
    config = transformers.AutoConfig.for_model(
        "kimi_k25",
        text_config=TEXT_SIZES | KIMI | {"model_type": "deepseek_v3"},
        vision_config=TOWER_SIZES | {"patch_size": 7, "pos_emb_height": 6, "pos_emb_width": 6},
        projection_hidden_size=48,
        projection_layer_norm_eps=0.1,
        image_token_id=VOCAB,
        tie_word_embeddings=False,
    )
    preprocessor = image_processor_class("kimi_k25")(
        size={"max_height": 16, "max_width": 16}, max_patches=90, patch_size=7
    )
    template = template_with("<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n")
    processor = make_processor("kimi_k25", preprocessor, tokenizer, chat_template=template)
    return write_with_processor(folder, config, processor, **saving)


def write_kimi_as_published(folder):
    tensors = load_file(write_kimi(folder) / "model.safetensors")
    published = {
        name.replace("model.mm_", "mm_")
        .replace("encoder.patch_", "patch_")
        .replace("model.blocks", "model.layers"): tensor
        for name, tensor in tensors.items()
    }
    save_file(published, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_llama(folder):
    separators = ["<|tile_x_separator|>", "<|tile_y_separator|>"]
    tokenizer = tokenizer_with(["<|patch|>", "<|image|>", "<|image_start|>", "<|image_end|>", *separators])
    projector = dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], 40)
    config = transformers.Llama4Config(
        text_config=TEXT_SIZES | LLAMA4,
        # transformers takes a square of patches to be as wide as the MLPs.
        vision_config=TOWER_SIZES | projector | {"intermediate_size": 4 * 48, "image_size": 28, "patch_size": 7},
        image_token_index=VOCAB,
    )
    preprocessor = image_processor_class("llama4")(size={"height": 28, "width": 28}, max_patches=6)
    processor = make_processor(
        "llama4", preprocessor, tokenizer, patch_size=7, chat_template=template_with("<|image|>")
    )
    return write_with_processor(folder, config, processor)


# Each writer's model gives an image of about 100 x 40 pixels from 9 to 30 tokens, which the binding test relies on.
VISION_MODELS = {
    "idefics3": write_idefics3,
    "qwen3_5": write_qwen,
    "gemma4": write_gemma,
    "kimi_k25": write_kimi_as_published,
    "llama4": write_llama,
}
VISION_VARIANTS = {
    "qwen3_5_moe": partial(write_qwen, model_type="qwen3_5_moe", text=QWEN_EXPERTS),
    "kimi_k25-saved": write_kimi,
    "kimi_k25-converted": partial(write_kimi, save_original_format=False),
}


@cache
def vision_oracle(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    return model, load_processor(folder)


def oracle_inputs(folder, parts):
    """transformers' inputs for one user turn. A part is text, or the bytes of an image file."""
    processor = vision_oracle(folder)[1]
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    pictures = [Pillow.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
    return processor(text=[text], images=[pictures], add_special_tokens=False, padding=False, return_tensors="pt")


@torch.no_grad()
def oracle_logits_with_images(folder, inputs, generated):
    """[tokens, vocabulary]: what transformers predicts after each token of the prompt and of `generated`."""
    more = torch.tensor([generated], dtype=torch.int64)
    appended = {"input_ids": more, "attention_mask": torch.ones_like(more), "mm_token_type_ids": torch.zeros_like(more)}
    longer = {key: torch.cat([inputs[key], values], dim=1) for key, values in appended.items() if key in inputs}
    pixels = {"pixel_values": inputs["pixel_values"].float()}  # Llama 4's are in BF16
    return vision_oracle(folder)[0](**dict(inputs) | longer | pixels).logits[0]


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


def finish(work):
    """Return the result of a tower's work, and the multiply-adds of each portion."""
    portions = []
    while True:
        try:
            portions.append(next(work))
        except StopIteration as finished:
            return finished.value, portions
