"""Records what llama.cpp computes for the tiny DeepSeek-V4.1 checkpoint, so that the tests need no build of it.

The record was made with the llama.cpp in the source package of llama-cpp-python 0.3.38 (`vendor/llama.cpp`). Build its
`llama` target for the CPU, link logits.cpp against it, and then run this from the repository's root:

    PYTHONPATH=src:tests python tests/data/llama_cpp/make_deepseek_v41.py LLAMA_CPP_FOLDER LOGITS_PROGRAM
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from support.deepseek_v41 import TEXT_CONFIG, write_v41

TOKENS = 200
KEPT_LOGITS = 24  # of each position


def convert(folder, target):
    """Run llama.cpp's own converter, and return its map from token ids to compressed ids."""
    import gguf
    from conversion.deepseek41 import DeepseekV41Model, engram_compressed_token_map

    class Converter(DeepseekV41Model):
        model_arch = DeepseekV41Model.model_arch

        def get_vocab_base_pre(self, tokenizer):
            return "gpt-2"  # the converter knows only published tokenizers, and no text is tokenized here

    converter = Converter(folder, gguf.LlamaFileType.ALL_F32, target, eager=True)
    add_tensor = converter.gguf_writer.add_tensor

    def add_decoded(name, tensor, raw_shape=None, raw_dtype=None):
        """ggml multiplies MXFP4 by inputs that it has rounded to 8 bits, so its own decoder widens the experts."""
        if raw_dtype != gguf.GGMLQuantizationType.MXFP4:
            return add_tensor(name, tensor, raw_shape, raw_dtype)
        return add_tensor(name, gguf.quants.dequantize(np.stack(list(tensor._chunks())), raw_dtype))

    converter.gguf_writer.add_tensor = add_decoded
    converter.write()
    return engram_compressed_token_map(folder)[0]


def run(program, model, ids, chunk):
    out = model.with_suffix(".bin")
    subprocess.run([program, model, out, str(chunk), *map(str, ids.tolist())], check=True, stderr=subprocess.DEVNULL)
    return torch.from_numpy(np.fromfile(out, np.float32)).view(len(ids), -1)


def main(source, program):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        digest = write_v41(folder)
        model = folder / "model.gguf"
        token_map = convert(folder, model)
        ids = torch.randint(TEXT_CONFIG["vocab_size"], (TOKENS,))
        logits = run(program, model, ids, chunk=64)
        print("llama.cpp differs from itself by", float((logits - run(program, model, ids, chunk=7)).abs().max()))
    record = {
        "ids": ids.short(),
        "logits": logits[:, :KEPT_LOGITS].clone(),
        "token_map": torch.tensor(token_map).short(),
    }
    save_file(record, Path(__file__).with_name("deepseek_v41.safetensors"), {"checkpoint": digest})


if __name__ == "__main__":
    main(*sys.argv[1:])
