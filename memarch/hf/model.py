"""The protocol's backbone as a causal language model of transformers."""

import contextlib
import copy
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.generation import GenerationMode
from transformers.modeling_outputs import CausalLMOutputWithPast

from memarch.errors import UsageError
from memarch.hf import padding, weights
from memarch.hf.cache import MemarchCache
from memarch.hf.config import MemarchConfig
from memarch.model.backbone import Losses, States
from memarch.model.block import BlockState


class MemarchForCausalLM(PreTrainedModel, GenerationMixin):
    """`model` is the backbone, and `model.memories` are its layers.

    Rows share a call only while their states have one shape, so a padded batch is slower for
    attention, and in training with an auxiliary loss.
    """

    config_class = MemarchConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    # Older and newer versions of transformers each read one of these to refuse assisted generation.
    _is_stateful = True
    _supported_generation_modes = [  # noqa: RUF012
        GenerationMode.GREEDY_SEARCH,
        GenerationMode.SAMPLE,
        GenerationMode.BEAM_SEARCH,
        GenerationMode.BEAM_SAMPLE,
    ]

    def __init__(self, config: MemarchConfig, loading: bool = False) -> None:
        if not loading:
            # Saved, so that a random tensor outside the state dict is drawn the same on loading.
            config = copy.deepcopy(config)
            config.weights_seed = int(torch.randint(2**32, (), device="cpu"))
        elif not hasattr(config, "weights_seed"):
            raise UsageError("saved weights need the config that was saved with them")
        super().__init__(config)
        self.model = weights.built_backbone(config, config.weights_seed)
        self.gradient_checkpointing = False
        if loading:
            self._built = dict(weights.named_tensors(self))
        else:
            self.model.to(torch.get_default_device())
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        past_key_values: MemarchCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Any:
        """In training, the loss includes the layers' auxiliary losses."""
        if input_ids is None or kwargs.get("inputs_embeds") is not None:
            raise UsageError("give input_ids and not inputs_embeds: some layers read the tokens")
        cache = kwargs.get("cache", past_key_values)  # its name in newer versions of transformers
        if cache is None and self._flag("use_cache", use_cache):
            cache = MemarchCache()
        if not isinstance(cache, MemarchCache | None):
            raise UsageError(f"the cache must be a MemarchCache, not a {type(cache).__name__}")
        seen = cache.get_seq_length() if cache else 0
        real = padding.real_tokens(input_ids, attention_mask, kwargs.get("position_ids"), seen)
        if isinstance(logits_to_keep, int) and logits_to_keep == 1:  # as in `generate`
            padding.require_new_tokens(attention_mask, real)

        losses: Losses = [] if self.training and labels is not None else None
        every_block = self._flag("output_hidden_states", output_hidden_states)
        with _outside_inference_mode():
            hidden = self._hidden(input_ids.clone(), real, cache, losses, every_block)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.model.head(hidden[:, kept, -1])

        loss = None
        if labels is not None:
            targets, total = padding.scored(labels, real), kwargs.get("num_items_in_batch")
            loss = self.loss_function(
                logits, None, logits.shape[-1], num_items_in_batch=total, shift_labels=targets
            )
            if losses:
                # Trainer adds up the losses of an accumulated batch, so each part gives its share.
                share = 1 if total is None else (targets != padding.IGNORED).sum() / total
                loss = loss + share * sum(losses)
        output = CausalLMOutputWithPast(
            loss, logits, cache, hidden.unbind(2) if every_block else None
        )
        return output if self._flag("return_dict", return_dict) else output.to_tuple()

    def consolidate(self, cache: MemarchCache) -> None:
        """End the stream in the cache, as the protocol does before its queries."""
        with _outside_inference_mode():
            for index, group in enumerate(cache.groups):
                if group.states is not None:
                    ids = torch.zeros(len(group.rows), 0, 1, dtype=torch.long, device=self.device)
                    states = self.model.consolidate(ids, group.states)
                    cache.groups[index] = group._replace(states=states)

    def _flag(self, name: str, given: bool | None) -> bool:
        return getattr(self.config, name) if given is None else given

    def _hidden(
        self,
        ids: Tensor,
        real: Tensor | None,
        cache: MemarchCache | None,
        losses: Losses,
        every_block: bool,
    ) -> Tensor:
        """`[batch, time, blocks, hidden_size]`, of the last block alone or of all."""
        lengths = [ids.shape[1]] * len(ids) if real is None else real.sum(1).tolist()
        ids = ids if real is None else padding.padding_last(ids, real)
        read = partial(self._read, losses=losses, tokens=sum(lengths), every_block=every_block)
        if cache is None:
            # Padding at the end changes no earlier output, so the rows go through together.
            x, _ = read(ids, None)
            if losses and real is not None:  # but it does change an auxiliary loss
                losses.clear()
                cache = MemarchCache()
        if cache is not None:
            x = padding.gathered(cache.read(read, ids, lengths), len(ids))
        return x if real is None else padding.put_back(x, real)

    def _read(
        self, ids: Tensor, states: States | None, losses: Losses, tokens: int, every_block: bool
    ) -> tuple[Tensor, States]:
        """These rows are a part of a batch of `tokens`, and their losses count for that part."""
        try:
            x = self.model.embedding(ids[..., None])
        except IndexError as error:
            raise UsageError(
                f"tokens run from {ids.min()} to {ids.max()}, beyond vocab_size="
                f"{self.config.vocab_size}; set it to len(tokenizer)"
            ) from error
        context, hidden, after = self.model.context(ids[..., None]), [x], []
        own: Losses = None if losses is None else []
        for block, state in zip(self.model.stack, states or repeat(BlockState()), strict=False):
            if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
                x, state = self._gradient_checkpointing_func(
                    _recorded, block, x, state, context, own
                )
            else:
                x, state = block(x, state, context, own)
            hidden.append(x)
            after.append(state)
        if losses is not None and own:
            losses += [loss * ids.numel() / tokens for loss in own]
        return torch.stack(hidden, 2) if every_block else x[:, :, None], tuple(after)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        with_report = kwargs.pop("output_loading_info", False)
        model, report = super().from_pretrained(
            pretrained_model_name_or_path, True, output_loading_info=True, **kwargs
        )
        if hasattr(model, "hf_device_map") and any(p.is_meta for p in model.parameters()):
            raise UsageError("a device_map cannot offload weights: layers read them directly")
        absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        weights.restore(model, vars(model).pop("_built"), absent)
        return (model, report) if with_report else model

    def save_pretrained(self, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
        tensors = weights.unshared(self.state_dict() if state_dict is None else state_dict)
        return super().save_pretrained(*args, state_dict=tensors, **kwargs)

    def initialize_weights(self) -> None:
        """Every layer has initialised itself."""

    def _init_weights(self, module: nn.Module) -> None:
        """Likewise."""

    def _adjust_tied_keys_with_tied_pointers(self, *_: Any) -> None:
        """`weights.restore` ties what was tied. transformers 5.2 would fail on a shared buffer."""

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def get_output_embeddings(self) -> nn.Module:
        return self.model.classifier

    def resize_token_embeddings(self, *_: Any, **__: Any) -> None:
        raise UsageError("the vocabulary cannot be resized; give the config its vocab_size")

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False


def _recorded(block: nn.Module, *inputs: Any) -> Any:
    """Reentrant checkpointing runs a block without autograd, and so would drop its own losses."""
    if not torch.is_grad_enabled():
        raise UsageError("gradient checkpointing needs use_reentrant=False")
    return block(*inputs)


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """A layer that learns as it reads needs autograd, which only `no_grad` can switch back on."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield
