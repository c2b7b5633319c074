"""Records what llama.cpp computes for the tiny Kimi K3 checkpoint. make_deepseek_v41.py says how to build it. Run:

PYTHONPATH=src:tests python tests/data/llama_cpp/make_kimi_k3.py LLAMA_CPP_FOLDER LOGITS_PROGRAM
"""

import sys
import tempfile
from pathlib import Path

import torch
from make_deepseek_v41 import KEPT_LOGITS, TOKENS, run
from safetensors.torch import save_file

from support.kimi_k3 import TINY, write_k3


def convert(folder, target):
    """Run llama.cpp's own converter, and widen its MXFP4 tensors with llama.cpp's own decoder."""
    import gguf
    from conversion.kimi_k3 import KimiK3Model

    class Converter(KimiK3Model):
        model_arch = KimiK3Model.model_arch

        def set_vocab(self):
            self._set_vocab_none()  # it would run Moonshot's tokenizer code, and no text is tokenized here

    converter = Converter(folder, gguf.LlamaFileType.ALL_F32, target, eager=True)
    add_tensor = converter.gguf_writer.add_tensor

    def add_decoded(name, tensor, raw_dtype):
        add_tensor(name, gguf.quants.dequantize(gguf.LazyNumpyTensor.to_eager(tensor), raw_dtype))

    converter.gguf_writer.add_tensor = add_decoded
    converter.write()


def main(source, program):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        digest = write_k3(folder)
        ids = torch.randint(TINY["vocab_size"], (TOKENS,))
        model = folder / "model.gguf"
        convert(folder, model)
        logits = run(program, model, ids, chunk=64)
        print("llama.cpp differs from itself by", float((logits - run(program, model, ids, chunk=1)).abs().max()))
    record = {"ids": ids.short(), "logits": logits[:, :KEPT_LOGITS].clone()}
    save_file(record, Path(__file__).with_name("kimi_k3.safetensors"), {"checkpoint": digest})


if __name__ == "__main__":
    main(*sys.argv[1:])
