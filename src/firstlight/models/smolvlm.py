"""SmolVLM, which transformers also calls Idefics3: Llama, and SigLIP on square tiles."""

from __future__ import annotations

from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.graph.ops import Fold, VisionEncoder
from firstlight.models.decoder import Decoder
from firstlight.models.llama import llama
from firstlight.models.parts import Module
from firstlight.models.siglip import Siglip, patches_along

_ROOT = Module(("model",))
_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12}
_DEFAULTS |= {"num_attention_heads": 16, "image_size": 224, "patch_size": 32}


def _vision(whole: Config, width: int) -> VisionEncoder:
    config, merge = whole.section("vision_config").over(_DEFAULTS), whole.count("scale_factor", 2)
    if not (side := patches_along(config)) or side % merge:
        raise whole.refuse("scale_factor", f"a divisor of {side}, the patches along a tile")
    encoder, projection = Siglip(config, merge), _ROOT / "connector.modality_projection.proj"
    folded, features = encoder.folded("folded"), encoder.folded("features", width, precise=True)
    connector = Fold(encoder.normed, folded), encoder.linear(projection, folded, features, False)
    placeholder = whole.count("image_token_id", 128_257, low=0)
    return encoder.then(_ROOT / "vision_model", connector, features, "idefics3", placeholder)


def smolvlm(config: Config) -> Decoder:
    text = config.section("text_config")
    if text.text("model_type", "llama") != "llama":
        raise text.refuse("model_type", "llama")
    decoder = llama(text.with_values(tie_word_embeddings=config.switch("tie_word_embeddings")))
    vision = _vision(config, text.count("hidden_size"))
    return replace(decoder, root=("model.text_model",), vision=vision)
