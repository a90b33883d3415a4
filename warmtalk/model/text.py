"""The prompt's encoder, umT5."""

import html
import logging
from dataclasses import dataclass

import ftfy
import torch
from tokenizers import Tokenizer
from torch import Tensor
from transformers import UMT5Config, UMT5EncoderModel

from warmtalk.model.stem import TEXT_ROWS
from warmtalk.weights import layout
from warmtalk.weights.tensors import Weights, fill

log = logging.getLogger(__name__)

END_OF_TEXT = 1
TABLE = "token_embedding.weight"

_PUBLISHED_SPELLING = {
    r"^encoder\.final_layer_norm": "norm",
    r"^encoder\.block": "blocks",
    r"layer\.0\.layer_norm": "norm1",
    r"layer\.0\.SelfAttention\.relative_attention_bias": "pos_embedding.embedding",
    r"layer\.0\.SelfAttention": "attn",
    r"layer\.1\.layer_norm": "norm2",
    r"layer\.1\.DenseReluDense": "ffn",
    r"\.wi_0\.": ".gate.0.",
    r"\.wi_1\.": ".fc1.",
    r"\.wo\.": ".fc2.",
}


@dataclass(frozen=True)
class TextEncoder:
    tokenizer: Tokenizer
    table: Tensor  # stays on the host: it is 2 GB, and a prompt takes a few rows
    model: UMT5EncoderModel

    def ids(self, prompt: str) -> list[int]:
        cleaned = " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())
        ids = self.tokenizer.encode(cleaned, add_special_tokens=False).ids
        if len(ids) >= TEXT_ROWS:
            log.warning("The prompt has %d tokens, and is cut at the %d that the model reads.", len(ids) + 1, TEXT_ROWS)
        return [*ids[: TEXT_ROWS - 1], END_OF_TEXT]

    def __call__(self, prompt: str) -> Tensor:
        """A row for each of the prompt's tokens."""
        rows = self.table[self.ids(prompt)].to(self.model.device)
        return self.model(inputs_embeds=rows[None]).last_hidden_state[0]


def load_text_encoder(weights: Weights, device: torch.device, dtype: torch.dtype) -> TextEncoder:
    tensors = weights.tensors(layout.TEXT_ENCODER)
    vocabulary, width = tensors.shape(TABLE)
    buckets, heads = tensors.shape("blocks.0.pos_embedding.embedding.weight")
    config = UMT5Config(
        vocab_size=vocabulary,
        d_model=width,
        d_kv=tensors.shape("blocks.0.attn.q.weight")[0] // heads,
        d_ff=tensors.shape("blocks.0.ffn.fc1.weight")[0],
        num_layers=tensors.count("blocks"),
        num_heads=heads,
        relative_attention_num_buckets=buckets,
        feed_forward_proj="gated-gelu",
        layer_norm_epsilon=1e-6,
    )
    with torch.device("meta"):
        model = UMT5EncoderModel(config)
    del model.shared, model.encoder.embed_tokens
    table = tensors.read(TABLE).to(device if device.type == "meta" else "cpu", dtype, copy=True)
    tokenizer = weights.tokenizer()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return TextEncoder(tokenizer, table, fill(model, tensors, device, dtype, _PUBLISHED_SPELLING, unused=TABLE))
