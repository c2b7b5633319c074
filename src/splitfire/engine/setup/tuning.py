"""Chooses the size of a device's steps, and how many of them are in flight."""

from dataclasses import dataclass

from splitfire.kernels.batch import DECODE_WIDTH
from splitfire.models.decoder import Decoder
from splitfire.protocol.messages import WorkerOptions

# A larger step multiplies hardly faster, and its activations take memory from KV. Experts each see only some of a
# step's tokens, so a model with them gets twice as many.
_GPU_STEP_TOKENS = 4096
# Under data parallelism, a rank's experts take the tokens of every replica, so each replica's steps are smaller.
_GPU_EXPERT_TOKENS = 16384
_LEAST_REPLICA_TOKENS = 1024
_CPU_STEP_WORK = 2e11  # weight bytes times tokens, so that a step takes a few seconds for any model


@dataclass(frozen=True)
class Tuning:
    """The fields have the same meanings as in `Capacity`."""

    slots: int
    step_tokens: int
    depth: int  # sampled steps in flight at once
    drafts: int = 0
    paced: bool = False

    @property
    def step_drafts(self) -> int:
        """The most drafts in a step. Each needs a row of logits, and a step with many rows seldom gains from more."""
        return max(self.slots, 4 * self.drafts) if self.drafts else 0


def default_tuning(whole: Decoder, options: WorkerOptions, replicas: int = 1) -> Tuning:
    drafts = DECODE_WIDTH - 1 if options.speculate else 0  # a wider row would count as a prompt
    paced = not options.step_tokens  # an operator who names a size gets that
    if whole.kernels.device.type == "cuda":
        tokens = _GPU_STEP_TOKENS * (2 if whole.config.num_local_experts > 1 else 1)
        tokens = min(tokens, max(_GPU_EXPERT_TOKENS // replicas, _LEAST_REPLICA_TOKENS))
        return Tuning(slots=256, step_tokens=options.step_tokens or tokens, depth=2, drafts=drafts, paced=paced)
    # The host's cores are the device, so there is nothing to overlap with.
    tokens = int(_CPU_STEP_WORK / sum(weight.nbytes for weight in whole.weights))
    tokens = min(max(tokens, 96), 576)
    return Tuning(slots=64, step_tokens=options.step_tokens or tokens, depth=1, drafts=drafts, paced=paced)
