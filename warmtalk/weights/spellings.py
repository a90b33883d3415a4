"""The one table of what other tools call the published files' tensors. Importable without torch."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from warmtalk.config import models
from warmtalk.weights import layout
from warmtalk.weights.layout import Shapes

# Each turns a name into the published one, and leaves a published name as it is.
_WAN = {r"^(model\.)?(diffusion_model\.)?": ""}
UMT5 = {  # from transformers'
    r"^(shared|encoder\.embed_tokens)\.": "token_embedding.",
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
CLIP = {  # from transformers', whose version 5 has dropped the prefix
    r"^(vision_model\.)?(?=embeddings\.|encoder\.|pre_layrnorm|post_layernorm)": "visual.",
    r"embeddings\.class_embedding": "cls_embedding",
    r"embeddings\.position_embedding\.weight": "pos_embedding",
    r"embeddings\.patch_embedding": "patch_embedding",
    r"pre_layrnorm": "pre_norm",
    r"post_layernorm": "post_norm",
    r"encoder\.layers": "transformer",
    r"layer_norm": "norm",
    r"self_attn\.[qkv]_proj": "attn.to_qkv",
    r"self_attn\.out_proj": "attn.proj",
    r"mlp\.fc1": "mlp.0",
    r"mlp\.fc2": "mlp.2",
}
WAV2VEC2 = {
    r"^(?=encoder\.|feature_|masked_spec_embed)": "wav2vec2.",
    r"parametrizations\.weight\.original0": "weight_g",
    r"parametrizations\.weight\.original1": "weight_v",
}
_SPELLINGS = {
    **{model.dit: _WAN for model in models.MODELS.values()},
    **dict.fromkeys((layout.SINGLE_ADAPTER, layout.MULTI_ADAPTER, layout.VAE), _WAN),
    layout.TEXT_ENCODER: UMT5,
    layout.IMAGE_ENCODER: CLIP,
    layout.AUDIO_ENCODER: WAV2VEC2,
}
# What repackaged files hold beside the part: Kijai's label, umT5's tokenizer, and the rest of transformers' CLIP.
_NOT_WEIGHTS = re.compile(r"model_type\.|spiece_model$|logit_scale$|text_model\.|(visual|text)_projection\.")


def respell(name: str, rules: Mapping[str, str]) -> str:
    """`name` after each substitution of a pattern, in order."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def stored_names(path: str, names: Iterable[str]) -> dict[str, list[str]]:
    """For each tensor of the published file `path`, those of another file whose rows make it up."""
    sources = defaultdict(list)
    for name in names:
        if not _NOT_WEIGHTS.match(published := respell(name, _SPELLINGS.get(path, {}))):
            sources[published].append(name)
    if tied := sources.get("token_embedding.weight"):  # transformers may store it twice
        del tied[1:]
    return {
        published: sorted(stored, key=lambda name: ("q_proj" not in name, name))  # q, k, v
        for published, stored in sources.items()
    }


def published_shapes(sources: Mapping[str, list[str]], stored: Shapes) -> Shapes:
    """`sources` is the result of `stored_names`."""
    shapes = {}
    for published, names in sources.items():
        shape = stored[names[0]]
        if len(names) > 1:
            shape = (sum(rows for name in names for rows in stored[name][:1]), *shape[1:])
        elif published in ("visual.cls_embedding", "visual.pos_embedding"):
            shape = (1,) * (3 - len(shape)) + shape
        shapes[published] = shape
    return shapes
