"""Makes a model read the tokens that stand for images and sound as padding, as Gemma 4's multimodal classes do.

The server calls only the language model within such a class, which would give each of those tokens its own embedding.
"""

from typing import Any

import torch
from torch import nn

from engine.base_model.families import family_of


def read_media_tokens_as_padding(model: Any) -> None:
    """Changes the input of each of the language model's tables of embeddings, if its family asks for that."""
    config = model.config
    named = (getattr(config, key, None) for key in family_of(config.model_type).padded_placeholders)
    placeholders = [token for token in named if token is not None and token < config.text_config.vocab_size]
    if placeholders:
        read_as = torch.arange(config.text_config.vocab_size, device=model.get_input_embeddings().weight.device)
        read_as[placeholders] = config.text_config.pad_token_id
        for table in model.get_decoder().children():
            if isinstance(table, nn.Embedding):
                table.register_forward_pre_hook(lambda _, inputs: read_as[inputs[0]])
