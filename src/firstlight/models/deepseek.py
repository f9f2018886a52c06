"""DeepSeek-V2 and V3: latent attention, shared experts, and routing by groups of experts."""

from __future__ import annotations

from dataclasses import dataclass

from firstlight.checkpoint import Config
from firstlight.graph.cache import LatentCache
from firstlight.graph.ops import Buffer, LatentAttention, Norm, Op, Routing
from firstlight.graph.weights import Absorbed, Split, Weight
from firstlight.models.decoder import MAX_HEAD_DIM, MAX_LAYERS, Decoder, layer_count
from firstlight.models.mixture import MixtureDecoder, expert_count
from firstlight.models.parts import linear, matrix, vector
from firstlight.models.rope import yarn_score_scale

# The norms inside attention were trained with this, whatever rms_norm_eps says.
_INNER_EPS = 1e-6


@dataclass(kw_only=True)
class _DeepSeek(MixtureDecoder):
    corrects_scores: bool

    def head_dims(self) -> tuple[int, int]:
        rope = self.config.count("qk_rope_head_dim", high=MAX_HEAD_DIM)
        if rope % 2:
            raise self.config.refuse("qk_rope_head_dim", "an even number")
        return rope, self.config.count("v_head_dim", high=MAX_HEAD_DIM)

    def attention(self, module: str, layer: int) -> list[Op]:
        config, heads, hidden = self.config, self.heads, self.hidden
        rope, value = self.head_dims()
        nope = config.count("qk_nope_head_dim", high=MAX_HEAD_DIM)
        cache = LatentCache(config.count("kv_lora_rank", high=MAX_HEAD_DIM), rope)
        queries, latent = Buffer("queries", heads * (nope + rope)), Buffer("latent", cache.head_dim)
        by_head = Split("heads", 0, nope + rope)
        bias = config.switch("attention_bias")

        if "q_lora_rank" in config:
            narrow = Buffer("query latent", config.count("q_lora_rank"))
            down = matrix(f"{module}.q_a_proj", narrow.width, hidden)
            up = matrix(f"{module}.q_b_proj", queries.width, narrow.width, by_head)
            ops: list[Op] = [
                linear(self.normed, [down], narrow, bias=bias),
                Norm(narrow, vector(f"{module}.q_a_layernorm", narrow.width), _INNER_EPS, narrow),
                linear(narrow, [up], queries),
            ]
        else:
            whole = matrix(f"{module}.q_proj", queries.width, hidden, by_head)
            ops = [linear(self.normed, [whole], queries)]

        compress = matrix(f"{module}.kv_a_proj_with_mqa", latent.width, hidden)
        rows = nope + value
        expand = matrix(f"{module}.kv_b_proj", heads * rows, cache.rank, Split("heads", 0, rows))
        output = matrix(f"{module}.o_proj", hidden, self.attended.width, Split("heads", 1, value))
        return [
            *ops,
            linear(self.normed, [compress], latent, bias=bias),
            LatentAttention(
                queries,
                latent,
                self.angles.out,
                cache,
                maps=Weight((expand,), absorbed=Absorbed(heads, nope, value)),
                norm=vector(f"{module}.kv_a_layernorm", cache.rank),
                eps=_INNER_EPS,
                scale=yarn_score_scale(config) / (nope + rope) ** 0.5,
                interleaved=config.switch("rope_interleave", True),
                absorbed=Buffer("absorbed", heads * cache.head_dim),
                out=self.attended,
            ),
            self.add_to_residual(self.attended, output, bias),
        ]

    def is_sparse(self, layer: int) -> bool:
        first = self.config.count("first_k_dense_replace", low=0)
        return layer >= first and layer % self.config.count("moe_layer_freq", 1) == 0

    def feed_forward(self, prefix: str, layer: int) -> list[Op]:
        ops = super().feed_forward(prefix, layer)
        shared = self.config.count("n_shared_experts", 0, low=0)
        if self.is_sparse(layer) and shared:
            gated = Buffer("shared gated", shared * self.expert_width)
            ops += self.mlp(f"{prefix}.mlp.shared_experts", gated)
        return ops

    def router_bias(self, block: str) -> Weight | None:
        if not self.corrects_scores:
            return None
        return vector(f"{block}.gate", self.experts, "e_score_correction_bias")

    def unused(self) -> list[tuple[str, str]]:
        key = "num_mtp_layers" if "num_mtp_layers" in self.config else "num_nextn_predict_layers"
        first, count = layer_count(self.config), self.config.count(key, 0, low=0, high=MAX_LAYERS)
        layers = "|".join(map(str, range(first, first + count)))
        drafting = (rf"model\.layers\.({layers})\..*", "they only draft further tokens")
        return [*super().unused(), drafting]


def _deepseek(config: Config, *, v3: bool) -> Decoder:
    experts = expert_count(config, "n_routed_experts", "num_local_experts", "num_experts")
    methods = ("noaux_tc",) if v3 else ("greedy", "group_limited_greedy")
    scoring = "sigmoid" if v3 else "softmax"
    for key, known in (("topk_method", methods), ("scoring_func", (scoring,))):
        if config.text(key, known[0]) not in known:
            raise config.refuse(key, " or ".join(known))
    groups = kept = group_best = 1
    if config.text("topk_method", methods[0]) != "greedy":
        groups, group_best = config.count("n_group"), 2 if v3 else 1
        if experts % groups or experts // groups < group_best:
            expected = f"a divisor of the {experts} experts, leaving at least {group_best} a group"
            raise config.refuse("n_group", expected)
        kept = config.count("topk_group", high=groups)
    normalize = config.switch("norm_topk_prob", v3)
    if not v3:
        normalize = normalize and config.count("num_experts_per_tok") > 1
    # V2 either renormalises or scales. V3 does both.
    scale = config.number("routed_scaling_factor") if v3 or not normalize else 1.0
    return _DeepSeek(
        config,
        mlp_bias=config.switch("mlp_bias"),
        experts=experts,
        expert_width=config.count("moe_intermediate_size"),
        routing=Routing(v3, normalize, scale, groups, kept, group_best),
        corrects_scores=v3,
    )


def deepseek_v2(config: Config) -> Decoder:
    defaults = {"first_k_dense_replace": 0, "routed_scaling_factor": 1.0, "q_lora_rank": 1536}
    return _deepseek(config.over(defaults), v3=False)


def deepseek_v3(config: Config) -> Decoder:
    defaults = {"first_k_dense_replace": 3, "routed_scaling_factor": 2.5, "q_lora_rank": 1536}
    return _deepseek(config.over(defaults), v3=True)
