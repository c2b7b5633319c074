"""A random head in the layout of Kimi K3's DSpark, and its logits as transformers' DeepSeek-V3 layers give them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from support.checkpoints import oracle

SIZES = {
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rms_norm_eps": 1e-6,  # transformers has this in its latents' norms, whatever the config says
    "max_position_embeddings": 512,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
OWN_SETTINGS = {"model_type": "k3_dspark", "target_layer_ids": [0, 1], "mask_token_id": 7, "markov_rank": 8}
BLOCK_SIZE = 7


def write_dspark(folder, hidden, vocab_size, **changes):
    """Return the head as a module whose tensors have the published names."""
    torch.manual_seed(1)
    sizes = SIZES | {"hidden_size": hidden, "vocab_size": vocab_size}
    config = transformers.DeepseekV3Config(**json.loads(json.dumps(sizes)), attn_implementation="eager")
    head = transformers.DeepseekV3Model(config)
    head.final_norm = head.norm
    del head.norm
    head.context_proj = nn.Linear(len(OWN_SETTINGS["target_layer_ids"]) * hidden, hidden, bias=False)
    head.context_norm = nn.RMSNorm(hidden, SIZES["rms_norm_eps"])
    markov = {name: nn.Embedding(vocab_size, OWN_SETTINGS["markov_rank"]) for name in ("markov_w1", "markov_w2")}
    head.markov_head = nn.ModuleDict(markov)
    for tensor in head.requires_grad_(False).parameters():
        tensor.copy_((0.2 * torch.randn(tensor.shape) + (tensor.ndim == 1)).bfloat16())
    save_file({name: tensor.bfloat16() for name, tensor in head.state_dict().items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(sizes | OWN_SETTINGS | {"target_hidden_size": hidden} | changes))
    return head


def write_recalling_dspark(folder, hidden, vocab_size, answers):
    """Its Markov term is so strong that it guesses a token that has followed the last one in those answers."""
    write_dspark(folder, hidden, vocab_size, markov_rank=vocab_size)
    successors = torch.zeros(vocab_size, vocab_size)
    for tokens in answers:
        successors[tokens[1:], tokens[:-1]] = 64
    markov = {"markov_head.markov_w1.weight": torch.eye(vocab_size), "markov_head.markov_w2.weight": successors}
    tensors = load_file(folder / "model.safetensors") | {name: one.bfloat16() for name, one in markov.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


@torch.no_grad()
def dense_logits(target, head, tokens, guesses):
    """What leads to each guess after `tokens`. Attention runs without a mask over the context and the block."""
    model = oracle(target)
    outputs = []
    hooks = [layer.register_forward_hook(lambda _, __, out: outputs.append(out)) for layer in model.model.layers]
    model(torch.tensor([tokens[:-1]]))
    for hook in hooks:
        hook.remove()
    context = head.context_norm(head.context_proj(torch.cat([outputs[n] for n in OWN_SETTINGS["target_layer_ids"]], 2)))
    x = model.get_input_embeddings()(torch.tensor([tokens[-1:] + [OWN_SETTINGS["mask_token_id"]] * (BLOCK_SIZE - 1)]))
    angles = head.rotary_emb(x, torch.arange(context.shape[1] + BLOCK_SIZE)[None])
    for layer in head.layers:
        x = x + layer.self_attn(torch.cat([context, layer.input_layernorm(x)], 1), angles, None)[0][:, -BLOCK_SIZE:]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    earlier = head.markov_head["markov_w1"](torch.tensor(tokens[-1:] + guesses[:-1]))
    return model.lm_head(head.final_norm(x))[0, : len(guesses)] + earlier @ head.markov_head["markov_w2"].weight.T
