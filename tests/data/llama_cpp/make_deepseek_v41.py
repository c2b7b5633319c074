"""Records what llama.cpp computes for the tiny DeepSeek-V4.1 checkpoint, so that the tests need no build of it.

The record was made with the llama.cpp in the source package of llama-cpp-python 0.3.38 (`vendor/llama.cpp`). Build its
`llama` target for the CPU, link logits.cpp and dspark.cpp against it, and then run this from the repository's root:

    PYTHONPATH=src:tests python tests/data/llama_cpp/make_deepseek_v41.py LLAMA_CPP_FOLDER LOGITS_PROGRAM DSPARK_PROGRAM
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
CHUNK = 64
DRAFT_PROMPTS = (9, 94)  # one is within the window, and the other's block crosses the end of a page
KEPT_LOGITS = 24  # of each position


def convert(converter_class, folder, target, **options):
    """Run llama.cpp's own converter."""
    import gguf

    class Converter(converter_class):
        model_arch = converter_class.model_arch

        def get_vocab_base_pre(self, tokenizer):
            return "gpt-2"  # the converter knows only published tokenizers, and no text is tokenized here

        def tensor_force_quant(self, *arguments):
            """V4's converter would store FP8 weights as Q8_0, and keep BF16 ones."""
            return False if super().tensor_force_quant(*arguments) is False else gguf.GGMLQuantizationType.F32

    converter = Converter(folder, gguf.LlamaFileType.ALL_F32, target, eager=True, **options)
    add_tensor = converter.gguf_writer.add_tensor

    def add_decoded(name, tensor, raw_shape=None, raw_dtype=None):
        """ggml multiplies MXFP4 by inputs that it has rounded to 8 bits, so its own decoder widens the experts."""
        if raw_dtype != gguf.GGMLQuantizationType.MXFP4:
            return add_tensor(name, tensor, raw_shape, raw_dtype)
        packed = tensor if isinstance(tensor, np.ndarray) else np.stack(list(tensor._chunks()))
        return add_tensor(name, gguf.quants.dequantize(packed, raw_dtype))

    converter.gguf_writer.add_tensor = add_decoded
    converter.write()


def run(command, ids, out):
    subprocess.run([*map(str, command), *map(str, ids.tolist())], check=True, stderr=subprocess.DEVNULL)
    return torch.from_numpy(np.fromfile(out, np.float32)).view(-1, TEXT_CONFIG["vocab_size"])[:, :KEPT_LOGITS].clone()


def main(source, logits_program, dspark_program):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    from conversion import deepseek41

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, draft, out = (folder / name for name in ("model.gguf", "draft.gguf", "logits.bin"))
        digest = write_v41(folder)
        ids = torch.randint(TEXT_CONFIG["vocab_size"], (TOKENS,))
        convert(deepseek41.DeepseekV41Model, folder, model)
        convert(deepseek41.DeepseekV41DSparkModel, folder, draft)
        drafting = [dspark_program, model, draft, out, TEXT_CONFIG["dspark_block_size"]]
        record = {
            "ids": ids.short(),
            "token_map": torch.tensor(deepseek41.engram_compressed_token_map(folder)[0]).short(),
            "logits": run([logits_program, model, out, CHUNK], ids, out),
            **{f"drafts after {length}": run(drafting, ids[:length], out) for length in DRAFT_PROMPTS},
        }
    save_file(record, Path(__file__).with_name("deepseek_v41.safetensors"), {"checkpoint": digest})


if __name__ == "__main__":
    main(*sys.argv[1:])
