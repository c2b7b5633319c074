"""Loads all that the gateway needs from a model's folder."""

import logging
from pathlib import Path

from splitfire.checkpoint.config import read_eos_ids, read_generation_config, read_model_config
from splitfire.checkpoint.hub import lacks_processor_files
from splitfire.checkpoint.manifest import is_bundle
from splitfire.errors import SplitfireError
from splitfire.text.calls.dialect import Dialect
from splitfire.text.calls.formats import END_MESSAGE
from splitfire.text.controls import Controls
from splitfire.text.encoder import PromptEncoder
from splitfire.text.grammar_sandbox import GrammarSandbox
from splitfire.text.image_tokens import ImageTokens
from splitfire.text.prompt import Prompter
from splitfire.text.resume_places import PlaceFinder
from splitfire.text.template import ChatTemplate
from splitfire.text.tokenizer import Tokenizer
from splitfire.text.turn_end import find_turn_end
from splitfire.vision.read import read_vision

log = logging.getLogger(__name__)


class TextModel:
    """A model without its weights: its tokenizer, chat template, tool-call format and generation defaults."""

    def __init__(self, folder: Path, *, token_reuse: bool = True, images: bool = False) -> None:
        """With `images`, also find out how the model writes an image, if it reads any."""
        config = read_model_config(folder)
        self.config = config
        self.max_context = config.max_context
        self.folder = folder
        self.defaults = read_generation_config(folder)
        tokenizer = Tokenizer(folder, config.max_context)
        self.tokenizer = tokenizer
        template = ChatTemplate(folder, tokenizer)
        self.dialect = Dialect(template, tokenizer)
        controls = Controls(tokenizer, template.source, self.dialect.spellings)
        self.image_tokens = _read_image_tokens(folder, tokenizer, controls) if images else None
        vision = self.image_tokens.vision if self.image_tokens else None
        self.prompter = Prompter(template, self.dialect, controls, vision)
        self.places = PlaceFinder(self.prompter, controls)
        self.encoder = PromptEncoder(tokenizer, controls, token_reuse)
        self.sandbox = GrammarSandbox()
        self.vocab_size = min(config.vocab_size, tokenizer.size)
        eos_token = tokenizer.named_tokens.get("eos_token", "")
        turn_end = find_turn_end(template, self.dialect, controls)
        eos_ids = {*read_eos_ids(folder), tokenizer.id_of(eos_token), turn_end}
        eos_ids.update(map(tokenizer.added_ids.get, self.dialect.format.end_tokens))
        if self.dialect.format.is_harmony:  # A config may name the token that ends each of an answer's messages.
            eos_ids.discard(tokenizer.added_ids[END_MESSAGE])
        self.eos_ids = frozenset(token for token in eos_ids if token is not None and 0 <= token < self.vocab_size)


def _read_image_tokens(folder: Path, tokenizer: Tokenizer, controls: Controls) -> ImageTokens | None:
    try:
        vision = read_vision(folder / "config.json")
        return ImageTokens(vision, tokenizer, controls) if vision else None
    except (SplitfireError, ValueError) as error:
        cure = "--language-model-only turns this warning off."
        if lacks_processor_files(folder) and is_bundle(folder):  # A bundle refuses a file that was added to it.
            cure = "Decompress the bundle, add that file from the model's page on the hub, and compress it again."
        elif lacks_processor_files(folder):
            cure = "Copy that file there from the model's page on the hub, or serve its hub name while online."
        log.warning("The model will read only text: %s. %s", error, cure)
        return None
