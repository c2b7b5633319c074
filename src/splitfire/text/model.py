"""All that the gateway needs from a model's folder."""

from pathlib import Path

from splitfire.checkpoint.config import read_eos_ids, read_generation_config, read_model_config
from splitfire.text.template import ChatTemplate
from splitfire.text.tokenizer import Tokenizer
from splitfire.text.trial import GrammarTrials


class TextModel:
    def __init__(self, folder: Path) -> None:
        embedding_rows = read_model_config(folder).vocab_size
        self.folder = folder
        self.defaults = read_generation_config(folder)
        self.tokenizer = Tokenizer(folder)
        self.template = ChatTemplate(folder, self.tokenizer)
        self.trials = GrammarTrials()
        self.vocab_size = min(embedding_rows, self.tokenizer.size)
        eos_ids = {*read_eos_ids(folder), self.tokenizer.id_of(self.tokenizer.named_tokens.get("eos_token", ""))}
        self.eos_ids = frozenset(token for token in eos_ids if token is not None and 0 <= token < self.vocab_size)
