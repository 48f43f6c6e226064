"""transformers' architectures at tiny size, and batches for them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers
from torch import nn

ROWS, LENGTH, VOCABULARY, WIDTH, CLASSES, PIXELS = 4, 8, 32, 16, 5, 16


def _tokens(generator, length=LENGTH):
    return torch.randint(3, VOCABULARY, (ROWS, length), generator=generator)


def _classes(generator):
    return torch.randint(CLASSES, (ROWS,), generator=generator)


def _normal(generator, *shape):
    return torch.randn(ROWS, *shape, generator=generator, dtype=torch.float32)


def text(generator):
    tokens = _tokens(generator)
    return {"input_ids": tokens, "labels": tokens}


def padded_text(generator, first=0):
    lengths = torch.randint(LENGTH // 2, LENGTH + 1, (ROWS, 1), generator=generator)
    mask = (torch.arange(LENGTH) < lengths).long()
    return {"input_ids": first + _tokens(generator), "attention_mask": mask, "labels": _classes(generator)}


def translation(generator):
    return {"input_ids": _tokens(generator), "labels": _tokens(generator, 6)}


def images(generator, pixels=PIXELS):
    return {"pixel_values": _normal(generator, 3, pixels, pixels), "labels": _classes(generator)}


def waveforms(generator):
    return {"input_values": _normal(generator, 64), "labels": _classes(generator)}


def speech(generator):
    return {"input_features": _normal(generator, 8, 2 * LENGTH), "labels": _tokens(generator, 6)}


def loss(model, batch):
    return model(**batch).loss


@dataclass(frozen=True)
class Architecture:
    kind: str
    class_name: str
    draw_batch: Callable
    settings: dict = field(default_factory=dict)
    held_out: bool = False
    """Nothing in paritylab was tuned on it."""
    pretrained: str | None = None
    """The name of its weights on the Hugging Face hub."""

    @property
    def model_class(self):
        return getattr(transformers, self.class_name)

    @property
    def pace(self):
        """A factor for learning rates."""
        return 0.01 if self.pretrained else 1.0

    def build(self, dropout=0.0, **changes):
        kind, settings = self.model_class.config_class, self.settings | changes
        config = kind.from_pretrained(self.pretrained, **settings) if self.pretrained else kind(**settings)
        for name, value in vars(config).items():
            if isinstance(value, float) and ("drop" in name or "jitter" in name):
                setattr(config, name, dropout * name.endswith(("dropout", "dropout_prob", "dropout_rate", "pdrop")))
        if self.pretrained:
            return self.model_class.from_pretrained(self.pretrained, config=config, dtype=torch.float32).train()
        return self.model_class(config)


def blocks(model):
    """The names of the modules in the outermost lists of layers."""
    found = []
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not name.startswith(tuple(f"{block}." for block in found)):
            found += [f"{name}.{index}" for index, child in enumerate(module) if list(child.children())]
    return tuple(found)


# At the usual 0.02, layers as narrow as these would hardly change their input.
_SPREAD = 1 / math.sqrt(2 * WIDTH)
_TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2, use_cache=False)
_STACK = dict(hidden_size=WIDTH, num_hidden_layers=2, initializer_range=_SPREAD)
_ENCODER = _STACK | dict(num_attention_heads=2, intermediate_size=24)
_TEXT = _ENCODER | _TOKENS | dict(max_position_embeddings=2 * LENGTH)
_LLAMA = _TEXT | dict(num_key_value_heads=1, head_dim=8)
_GPT = _TOKENS | dict(n_embd=WIDTH, n_layer=2, n_head=2, n_positions=LENGTH, initializer_range=_SPREAD)
_LABELS = dict(num_labels=CLASSES)
_EXPERTS = dict(num_experts_per_tok=2, intermediate_size=8)
_QWEN_EXPERTS = _LLAMA | _EXPERTS | dict(num_experts=4, moe_intermediate_size=8)
_MAMBA = _STACK | _TOKENS | dict(state_size=4, conv_kernel=3)
_SEQUENCES = _TOKENS | dict(d_model=WIDTH, decoder_start_token_id=1)
_T5 = _SEQUENCES | dict(d_kv=8, d_ff=24, num_layers=1, num_heads=2, relative_attention_num_buckets=8)
_BART = _SEQUENCES | dict(init_std=_SPREAD, encoder_layers=1, encoder_attention_heads=2, encoder_ffn_dim=24)
_BART |= dict(decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=24)
_POSITIONS = dict(max_position_embeddings=2 * LENGTH)
_PATCHES = _LABELS | dict(image_size=PIXELS, patch_size=4, initializer_range=_SPREAD)
_STAGES = _LABELS | dict(hidden_sizes=[8, 12], depths=[1, 1])
_WAVES = _ENCODER | _LABELS | dict(num_hidden_layers=1, classifier_proj_size=8, mask_time_prob=0.0)
_WAVES |= dict(conv_dim=(8, 8), conv_stride=(3, 2), conv_kernel=(4, 3))
_WAVES |= dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2)
_WHISPER = _BART | dict(num_mel_bins=8, max_source_positions=LENGTH, max_target_positions=LENGTH)
_held_out = functools.partial(Architecture, held_out=True)

ARCHITECTURES = {
    "llama": Architecture("decoder", "LlamaForCausalLM", text, _LLAMA),
    "gpt2": Architecture("decoder", "GPT2LMHeadModel", text, _GPT | dict(n_inner=24)),
    "opt": Architecture("decoder", "OPTForCausalLM", text, _TEXT | dict(ffn_dim=24, init_std=_SPREAD)),
    "gemma2": Architecture("decoder", "Gemma2ForCausalLM", text, _LLAMA | dict(sliding_window=4)),
    "bloom": Architecture("decoder", "BloomForCausalLM", text, _STACK | _TOKENS | dict(n_head=2)),
    "bert": Architecture("encoder", "BertForSequenceClassification", padded_text, _TEXT | _LABELS),
    "mixtral": Architecture("experts", "MixtralForCausalLM", text, _LLAMA | _EXPERTS | dict(num_local_experts=4)),
    "qwen2-moe": Architecture(
        "experts", "Qwen2MoeForCausalLM", text, _QWEN_EXPERTS | dict(shared_expert_intermediate_size=8)
    ),
    "olmoe": Architecture(
        "experts", "OlmoeForCausalLM", text, _LLAMA | _EXPERTS | dict(num_experts=4, output_router_logits=True)
    ),
    "mamba": Architecture("state-space", "MambaForCausalLM", text, _MAMBA),
    "t5": Architecture("encoder-decoder", "T5ForConditionalGeneration", translation, _T5),
    "bart": Architecture("encoder-decoder", "BartForConditionalGeneration", translation, _BART | _POSITIONS),
    "resnet": Architecture(
        "convolutional", "ResNetForImageClassification", images, _STAGES | dict(embedding_size=4, layer_type="basic")
    ),
    "convnext": Architecture(
        "convolutional",
        "ConvNextForImageClassification",
        images,
        _STAGES | dict(num_stages=2, patch_size=2, layer_scale_init_value=0.5, initializer_range=_SPREAD),
    ),
    "vit": Architecture("vision", "ViTForImageClassification", images, _ENCODER | _PATCHES),
    "wav2vec2": Architecture("audio", "Wav2Vec2ForSequenceClassification", waveforms, _WAVES),
    "bert-tiny": Architecture(
        "encoder",
        "BertForSequenceClassification",
        functools.partial(padded_text, first=2000),
        _LABELS,
        pretrained="google/bert_uncased_L-2_H-128_A-2",
    ),
    "resnet-18": Architecture(
        "convolutional",
        "ResNetForImageClassification",
        functools.partial(images, pixels=64),
        pretrained="microsoft/resnet-18",
    ),
    "gpt-neox": Architecture("decoder", "GPTNeoXForCausalLM", text, _TEXT),
    "deberta-v2": Architecture(
        "encoder",
        "DebertaV2ForSequenceClassification",
        padded_text,
        _TEXT | _LABELS | dict(pooler_hidden_size=WIDTH, relative_attention=True, pos_att_type=["c2p", "p2c"]),
    ),
    "granite-moe": Architecture(
        "experts", "GraniteMoeForCausalLM", text, _LLAMA | _EXPERTS | dict(num_local_experts=4)
    ),
    "mamba2": Architecture(
        "state-space", "Mamba2ForCausalLM", text, _MAMBA | dict(num_heads=4, head_dim=8, n_groups=1, chunk_size=4)
    ),
    "pegasus": Architecture("encoder-decoder", "PegasusForConditionalGeneration", translation, _BART | _POSITIONS),
    "regnet": Architecture(
        "convolutional", "RegNetForImageClassification", images, _STAGES | dict(embedding_size=4, groups_width=4)
    ),
    "swin": Architecture(
        "vision",
        "SwinForImageClassification",
        images,
        _PATCHES | dict(embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=2, mlp_ratio=2.0),
    ),
    "whisper": Architecture("audio", "WhisperForConditionalGeneration", speech, _WHISPER),
    "phi": _held_out("decoder", "PhiForCausalLM", text, _TEXT),
    "stablelm": _held_out("decoder", "StableLmForCausalLM", text, _TEXT | dict(num_key_value_heads=1)),
    "electra": _held_out(
        "encoder", "ElectraForSequenceClassification", padded_text, _TEXT | _LABELS | dict(embedding_size=8)
    ),
    "qwen3-moe": _held_out("experts", "Qwen3MoeForCausalLM", text, _QWEN_EXPERTS),
    "falcon-mamba": _held_out("state-space", "FalconMambaForCausalLM", text, _MAMBA),
    "mbart": _held_out("encoder-decoder", "MBartForConditionalGeneration", translation, _BART | _POSITIONS),
    "convnext-v2": _held_out(
        "convolutional",
        "ConvNextV2ForImageClassification",
        images,
        _STAGES | dict(num_stages=2, patch_size=2, initializer_range=_SPREAD),
    ),
    "hubert": _held_out("audio", "HubertForSequenceClassification", waveforms, _WAVES),
    "olmo2": _held_out("decoder", "Olmo2ForCausalLM", text, _LLAMA),
    "roberta": _held_out("encoder", "RobertaForSequenceClassification", padded_text, _TEXT | _LABELS),
    "ernie-moe": _held_out(
        "experts",
        "Ernie4_5_MoeForCausalLM",
        text,
        _LLAMA | dict(moe_num_experts=4, moe_k=2, moe_intermediate_size=8, moe_num_shared_experts=1),
    ),
    "blenderbot": _held_out("encoder-decoder", "BlenderbotForConditionalGeneration", translation, _BART | _POSITIONS),
    "deit": _held_out("vision", "DeiTForImageClassification", images, _ENCODER | _PATCHES),
}
