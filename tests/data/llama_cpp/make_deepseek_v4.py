"""Records what llama.cpp computes for the tiny DeepSeek V4 with DSpark. make_deepseek_v41.py says how to build it. Run:

PYTHONPATH=src:tests python tests/data/llama_cpp/make_deepseek_v4.py LLAMA_CPP_FOLDER LOGITS_PROGRAM DSPARK_PROGRAM
"""

import sys
import tempfile
from pathlib import Path

import torch
from make_deepseek_v41 import CHUNK, TOKENS, convert, run
from safetensors.torch import save_file

from support.deepseek_v4_dspark import CONFIG, write_v4_with_dspark

# The prompt and the block fit in the window. Past it, llama.cpp slides the window within V4's block, whereas vLLM keeps
# it still, as both do for V4.1.
DRAFT_PROMPT = 9


def main(source, logits_program, dspark_program):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    from conversion import deepseek

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model, draft, out = (folder / name for name in ("model.gguf", "draft.gguf", "logits.bin"))
        digest = write_v4_with_dspark(folder)
        ids = torch.randint(CONFIG["vocab_size"], (TOKENS,))
        convert(deepseek.DeepseekV4Model, folder, model)
        convert(deepseek.DeepseekV4DSparkModel, folder, draft, target_model_dir=folder)
        drafting = [dspark_program, model, draft, out, CONFIG["dspark_block_size"]]
        record = {
            "ids": ids.short(),
            "logits": run([logits_program, model, out, CHUNK], ids, out),
            f"drafts after {DRAFT_PROMPT}": run(drafting, ids[:DRAFT_PROMPT], out),
        }
    save_file(record, Path(__file__).with_name("deepseek_v4.safetensors"), {"checkpoint": digest})


if __name__ == "__main__":
    main(*sys.argv[1:])
