"""The models that hopper_models.py runs, and what it runs on each."""

from typing import NamedTuple

PROMPT, POSITION, CACHE = 4096, 1024, 2048  # tokens: of a prefill, before a decode, and of room
OURS, PEER = "rocroller", "inductor"


class Preset(NamedTuple):
    """A model type of transformers, with the sizes of a published model but fewer layers."""

    model_type: str
    layers: int
    sizes: dict

    @property
    def has_experts(self):
        return "num_experts" in self.sizes


def _sizes(vocabulary, hidden, intermediate, heads, kv_heads, head_size):
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
    }


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_EXPERTS |= {"norm_topk_prob": True}
PRESETS = {
    "llama": Preset("llama", 8, _sizes(128256, 4096, 14336, 32, 8, 128)),  # Llama 3 8B
    "qwen3": Preset("qwen3", 8, _sizes(151936, 4096, 12288, 32, 8, 128)),  # Qwen3-8B
    "gemma2": Preset("gemma2", 8, _sizes(256000, 3584, 14336, 16, 8, 256)),  # Gemma 2 9B
    "gpt2": Preset("gpt2", 12, {}),
    "moe": Preset("qwen3_moe", 4, _sizes(151936, 2048, 6144, 32, 4, 128) | _EXPERTS),  # 30B-A3B
}


class Setup(NamedTuple):
    """One compiled model. Cases that have the same one share its process."""

    backend: str
    decodes: bool
    batch: int
    weights: str | None = None
    experts: str | None = None  # the name of transformers' implementation


class Case(NamedTuple):
    decodes: bool = True
    batch: int = 1
    as_graph: bool = True
    weights: str | None = None  # of our side. The peer's are bf16

    def setups(self, preset, with_peer):
        """Ours, which takes the model as it comes, and then each that the peer may be best with."""
        ours = Setup(OURS, self.decodes, self.batch, self.weights)
        experts = [None]
        if preset.has_experts:  # batched_mm copies an expert for each token
            experts = ["grouped_mm", "batched_mm"] if self.decodes else ["grouped_mm"]
        peers = [Setup(PEER, self.decodes, self.batch, None, each) for each in experts]
        return [ours, *peers] if with_peer else [ours]


CASES = {
    "prefill": Case(decodes=False, as_graph=False),
    "decode": Case(),
    "no-graph": Case(as_graph=False),
    "int4": Case(weights="int4"),
    "batch16": Case(batch=16),
}


def cases_of(preset):
    return ["prefill", "decode", "batch16"] if preset.has_experts else [*CASES]
