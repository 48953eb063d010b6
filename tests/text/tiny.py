"""Tiny random models, saved as a user's folder would be."""

import torch

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TOKENS = {"vocab_size": 258, "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": 257}


def save(folder, architecture, config, template=TEMPLATE):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|start|>", eos_token="<|end|>", pad_token="<|end|>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        architecture(config).save_pretrained(folder)
    return folder


def save_llama(folder, context=4096, template=TEMPLATE):
    from transformers import LlamaConfig, LlamaForCausalLM

    # Large weights make each token depend on the whole prompt and on its positions.
    config = LlamaConfig(
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=context,
        initializer_range=0.3,
        **TOKENS,
    )
    return save(folder, LlamaForCausalLM, config, template)


def save_longrope(folder, switch=36):
    from transformers import Phi3Config, Phi3ForCausalLM

    rope = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 100.0}
    config = Phi3Config(
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=256,
        original_max_position_embeddings=switch,
        rope_parameters={"rope_type": "longrope", **rope},
        initializer_range=0.3,
        **TOKENS,
    )
    return save(folder, Phi3ForCausalLM, config)


def save_mamba(folder):
    from transformers import MambaConfig, MambaForCausalLM

    config = MambaConfig(
        hidden_size=16,
        state_size=8,
        num_hidden_layers=2,
        conv_kernel=4,
        initializer_range=0.5,
        tie_word_embeddings=False,
        **TOKENS,
    )
    return save(folder, MambaForCausalLM, config, template=None)
