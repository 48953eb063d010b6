"""A language model with a token for each code of each level."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutput

from memarch.errors import UsageError
from memarch.text.genmem.addresses import Address, AddressSpace, Allowed
from memarch.text.local import LocalModel
from memarch.text.models import ModelSettings, PromptTooLong

Tokens = tuple[int, ...]
Branch = tuple[Tokens, Address]
"""A prompt, and the start of an address."""


class Segment(NamedTuple):
    """One turn of the policy: an address, or a text."""

    prompt: Tokens
    target: Tokens
    choices: tuple[Tokens, ...] | None = None
    """The tokens that each position of an address chooses among. A text has all the others."""


class PolicyModel:
    """Dropout stays off, so that a rollout and its update see the same distribution.

    The words' embeddings and head stay fixed. In a small model they are nearly half the weights.
    """

    def __init__(self, name: str | Path, space: AddressSpace, device: str) -> None:
        self.model = LocalModel(ModelSettings(name=str(name), device=device), cache=None)
        self.space, self.device = space, self.model.device
        self.tokenizer, self.network = self.model.tokenizer, self.model.network
        self.seq2seq = self.network.config.is_encoder_decoder
        if self.model.recurrent:
            raise UsageError(f"{name} has a recurrent state; the policy needs an attention cache")
        if not self.model.stop_tokens:
            raise UsageError(f"{name} has no end-of-text token, so it cannot be the policy")
        # A chat model's turn may end with another token than its documents do.
        own = self.tokenizer.eos_token_id
        self.stop = self.model.stop_tokens[0] if own is None else own
        if space.tokens[0] not in self.tokenizer.get_added_vocab():
            self._add_tokens()
        ids = self.tokenizer.convert_tokens_to_ids(space.tokens)
        self.first = ids[0]
        if ids != list(range(self.first, len(self.tokenizer))):
            raise UsageError(f"{name} has address tokens for other levels than {space.levels}")
        # Views of the address tokens' rows, so that a step on them is a step on the matrices.
        self.code_rows = [torch.nn.Parameter(m.data[self.first :]) for m in self.token_matrices]
        for module in self.network.modules():
            if isinstance(module, torch.nn.Embedding) and module.weight is self.token_matrices[0]:
                module.register_forward_hook(self._with_code_gradients)

    @property
    def token_matrices(self) -> list[Tensor]:
        """The embeddings and the head; one matrix if they are tied."""
        ends = self.network.get_input_embeddings(), self.network.get_output_embeddings()
        return list({id(end.weight): end.weight for end in ends}.values())

    def save(self, folder: Path) -> None:
        self.network.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def encode(self, prompt: str, room: int) -> Tokens:
        tokens = self.model.prompt([{"role": "user", "content": prompt}])
        # Past longrope's switch, a reply would depend on the other prompts of its batch.
        limit = min(filter(None, (self.model.rope_switch, self.model.context)), default=0)
        if limit and len(tokens) + (0 if self.seq2seq else room) > limit:
            raise PromptTooLong(
                f"the prompt {prompt[:60]!r}... has {len(tokens):,} tokens; with its reply it does "
                f"not fit the policy's context of {limit:,}, and prompts are never cut"
            )
        return tuple(tokens)

    def decode(self, target: Tokens) -> str | None:
        """None if the text was cut off."""
        if target[-1] not in self.model.stop_tokens:
            return None
        return self.tokenizer.decode(target[:-1], skip_special_tokens=True).strip()

    def address_segment(self, prompt: str, address: Address, allowed: Allowed) -> Segment:
        choices = tuple(
            tuple(self._token(level, code) for code in allowed(address[:level]))
            for level in range(len(address))
        )
        return Segment(self.encode(prompt, len(address)), self._tokens(address), choices)

    def text_segment(self, prompt: str, text: str) -> Segment:
        target = (*self.model.encode(text, special=False), self.stop)
        if max(target) >= self.first:
            raise UsageError(f"the text {text[:60]!r} holds an address token")
        return Segment(self.encode(prompt, len(target)), target)

    def log_probs(self, segments: Sequence[Segment]) -> list[Tensor]:
        """Of each target token, given its prompt and those before it. All texts, or none."""
        if self.seq2seq:
            start = self.network.generation_config.decoder_start_token_id
            inputs = self._inputs([s.prompt for s in segments])
            inputs["decoder_input_ids"] = self._padded([(start, *s.target[:-1]) for s in segments])
        else:
            inputs = self._inputs([(*s.prompt, *s.target[:-1]) for s in segments])
        skipped = [0 if self.seq2seq else len(s.prompt) - 1 for s in segments]
        marks = [(0,) * n + (1,) * len(s.target) for n, s in zip(skipped, segments, strict=True)]
        targets = self._padded([tuple(token for s in segments for token in s.target)]).T
        choices = [own for segment in segments for own in segment.choices or ()]
        logits = self._logits(self._padded(marks).bool(), bool(choices), **inputs, use_cache=False)
        if choices:
            banned = torch.ones_like(logits, dtype=torch.bool)
            for row, own in zip(banned, choices, strict=True):
                row[[token - self.first for token in own]] = False
            logits, targets = logits.masked_fill(banned, -torch.inf), targets - self.first
        picked = logits.log_softmax(-1).gather(1, targets)[:, 0]
        return list(picked.split([len(segment.target) for segment in segments]))

    @torch.no_grad()
    def reader(self, prompts: Sequence[Tokens]) -> Callable[[Sequence[Branch]], Tensor]:
        """Reads prompts of one length, once. The result gives the next level's logits."""
        if self.seq2seq:
            starts = [self.network.generation_config.decoder_start_token_id] * len(prompts)
            read = self.network.get_encoder()(input_ids=self._padded(prompts))[0]
        else:
            starts = [prompt[-1] for prompt in prompts]
            read = self.network.base_model(self._padded(prompts)[:, :-1], use_cache=True)

        @torch.no_grad()
        def next_logits(branches: Sequence[Branch]) -> Tensor:
            rows = [prompts.index(prompt) for prompt, _ in branches]
            tails = (self._tokens(prefix) for _, prefix in branches)
            ids = self._padded([(starts[r], *tail) for r, tail in zip(rows, tails, strict=True)])
            if self.seq2seq:
                inputs = {"encoder_outputs": (read[rows],), "decoder_input_ids": ids}
            else:
                cache = copy.deepcopy(read.past_key_values)
                cache.batch_select_indices(torch.tensor(rows, device=self.device))
                inputs = {"past_key_values": cache, "input_ids": ids}
            logits = self._logits((slice(None), -1), True, **inputs, use_cache=not self.seq2seq)
            return logits.split(self.space.levels, 1)[len(branches[0][1])].cpu()

        return next_logits

    @torch.no_grad()
    def write(self, prompts: Sequence[str], max_tokens: int, sample: bool) -> list[Segment]:
        """Greedy, or a sample from torch's generator at temperature 1."""
        encoded = [self.encode(prompt, max_tokens) for prompt in prompts]
        inputs = self._inputs(encoded, "right" if self.seq2seq else "left")
        stops = self.model.stop_tokens
        output = self.network.generate(
            **inputs,
            max_new_tokens=max_tokens,
            eos_token_id=stops,
            pad_token_id=self.stop,
            suppress_tokens=list(range(self.first, len(self.tokenizer))),
            **({"do_sample": True, "top_k": 0} if sample else {}),
        )
        rows = output[:, 1 if self.seq2seq else inputs["input_ids"].shape[1] :].tolist()
        ends = [next((i + 1 for i, t in enumerate(row) if t in stops), len(row)) for row in rows]
        return [Segment(p, tuple(r[:e])) for p, r, e in zip(encoded, rows, ends, strict=True)]

    def _logits(self, positions: Any, codes: bool, **inputs: Any) -> Tensor:
        """Of the codes or of the words. The head is large, so it sees only what it must."""
        states = []

        def narrow(_: Any, arguments: tuple[Tensor]) -> Tensor:
            states.append(arguments[0][positions])
            return states[0][None, :0] if codes else states[0][None]

        with self.network.get_output_embeddings().register_forward_pre_hook(narrow):
            words = self.network(**inputs).logits[0, :, : self.first]
        return states[0] @ self.code_rows[-1].T if codes else words

    def _with_code_gradients(self, _: Any, arguments: tuple[Tensor], embedded: Tensor) -> Tensor:
        codes = arguments[0] - self.first
        rows = torch.nn.functional.embedding(codes.clamp(min=0), self.code_rows[0])
        return embedded + (codes >= 0)[..., None] * (rows - rows.detach())

    def _inputs(self, rows: Sequence[Tokens], side: str = "right") -> dict[str, Any]:
        """An encoder reads each different row once; the rollouts of a task mostly share one."""
        distinct = list(dict.fromkeys(rows)) if self.seq2seq else rows
        mask = self._padded([(1,) * len(row) for row in distinct], side)
        inputs = {"input_ids": self._padded(distinct, side), "attention_mask": mask}
        if not self.seq2seq:
            return inputs
        order = [distinct.index(row) for row in rows]
        states = self.network.get_encoder()(**inputs)[0][order]
        return {"encoder_outputs": BaseModelOutput(states), "attention_mask": mask[order]}

    def _padded(self, rows: Sequence[Tokens], side: str = "right") -> Tensor:
        tensors = [torch.tensor(row, device=self.device) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_side=side)

    def _token(self, level: int, code: int) -> int:
        return self.first + sum(self.space.levels[:level]) + code

    def _tokens(self, address: Address) -> Tokens:
        return tuple(self._token(level, code) for level, code in enumerate(address))

    @torch.no_grad()
    def _add_tokens(self) -> None:
        first = len(self.tokenizer)
        self.tokenizer.add_tokens(self.space.tokens)
        # FLAN-T5's config claims a tied head that it has not, and resizing would overwrite it.
        self.network.config.tie_word_embeddings = len(self.token_matrices) == 1
        self.network.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)
        embeddings, *heads = self.token_matrices
        random = torch.Generator().manual_seed(0)
        noise = torch.randn(embeddings[first:].shape, generator=random).to(self.device)
        # Codes must differ as inputs, while as outputs they should start equally likely.
        spread = embeddings[:first].std(0) * (1.0 if heads else 0.1)
        embeddings[first:] = embeddings[:first].mean(0) + spread * noise
        for head in heads:
            head[first:] = 0
