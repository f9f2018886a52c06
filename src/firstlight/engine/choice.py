"""One of a request's n outputs: what it asks of each step, and what it makes of the answer."""

from __future__ import annotations

from collections.abc import Sequence as Listing
from itertools import islice, takewhile

from firstlight.engine.drafts import Drafter
from firstlight.engine.grammar import Constraint
from firstlight.engine.outputs import Logprob, Logprobs, Update
from firstlight.engine.request import Request
from firstlight.engine.startup import Startup
from firstlight.engine.stats import Times
from firstlight.engine.text import Detokenizer, StopStrings
from firstlight.errors import FirstlightError, Problem
from firstlight.graph.batch import Chunk, Draw, Drawn
from firstlight.scheduler import Sequence

Tokens = Listing[int]

_MASK = 2**64 - 1


def _mix(x: int) -> int:
    """The finaliser of SplitMix64."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def uniform(seed: int, position: int) -> float:
    """A random number in [0, 1). Having no state, it cannot depend on how steps were batched."""
    return (_mix(_mix(seed) + position) >> 11) * 2.0**-53


class Choice:
    def __init__(
        self, request: Request, index: int, seed: int, startup: Startup, may_run_ahead: bool
    ) -> None:
        self.request, self.index, tokenizer = request, index, startup.tokenizer
        adapter = request.adapter.identity if request.adapter else None
        self.sequence = Sequence(list(request.prompt_token_ids), salt=request.salt, adapter=adapter)
        if request.illustrations:
            self.sequence.marks = request.illustrations.marks()
        lookup = startup.plan.lookup
        self._drafter = lookup and Drafter(self.sequence.tokens, lookup)
        self._may_run_ahead = may_run_ahead and not lookup
        self.last_draw = 0  # its place among the draws of its latest step
        self.times = Times(request.arrived)
        # Set where its grammar gave out. The step still runs, as others may share its blocks.
        self.failure: Problem | None = None
        self._seed, self._tokenizer, self._vocab_size = (
            seed,
            tokenizer,
            startup.plan.graph.vocab_size,
        )
        grammar = request.grammar
        self._constraint = Constraint(grammar, tokenizer, request.thinking) if grammar else None
        self.prompt_length = len(request.prompt_token_ids)
        self._prompt_logprobs: list[Logprobs | None] | None = None
        if request.prompt_logprobs is not None and index == 0:
            self._prompt_logprobs = [None]
            self.sequence.reusable = 0  # a cached token has no logits
        params = request.params
        self._text = Detokenizer(
            tokenizer, request.prompt_token_ids, params.skip_special_tokens, request.markers
        )
        self._stops = StopStrings(params.stop or (), params.include_stop_str_in_output)

    @property
    def written(self) -> int:
        return len(self.sequence.tokens) - self.prompt_length

    def chunk(self, start: int, end: int, adapter: int | None) -> Chunk:
        tokens, blocks = self.sequence.tokens, self.sequence.blocks
        if end > len(tokens):
            return Chunk(
                [0],
                start,
                blocks,
                [self._next_draw(0, ahead=[0])],
                adapter=adapter,
                follows=self.last_draw,
            )
        draws = []
        if self._prompt_logprobs is not None:
            # After a preemption, the rows that were scored already are not scored again.
            rows = range(max(start, len(self._prompt_logprobs) - 1), min(end, len(tokens) - 1))
            top = self.request.prompt_logprobs
            draws = [Draw(row - start, given=tokens[row + 1], top_logprobs=top) for row in rows]
        if end == len(tokens):
            draws.append(self._next_draw(end - 1 - start))
        return Chunk(tokens[start:end], start, blocks, draws, adapter=adapter)

    def draft(self, price: float) -> list[int]:
        """Guesses at the tokens after the next one's row, up to any that would end the output."""
        if not self._drafter or self.failure:
            return []
        request = self.request
        tokens = islice(self._drafter.draft(price), request.max_tokens - self.written - 1)
        return list(
            takewhile(lambda t: not (self._is_eos(t) or t in request.stop_token_ids), tokens)
        )

    def extend(self, chunk: Chunk, draft: list[int]) -> None:
        """Adds a row for each guess, with the draw that would be made if all so far were right."""
        constraint, draws = self._constraint and self._constraint.fork(), list(chunk.draws)
        for count, token in enumerate(draft, 1):
            if (mask := draws[-1].mask) and not mask[token >> 3] >> (token & 7) & 1:
                break
            try:
                if constraint:
                    constraint.advance(token)
                draws.append(self._draw(count, draft[:count], constraint))
            except FirstlightError:
                break
        chunk.token_ids, chunk.draws = [*chunk.token_ids, *draft[: len(draws) - 1]], draws

    def stop_drafting(self) -> None:
        self._drafter = None

    def _next_draw(self, offset: int, ahead: Tokens = ()) -> Draw:
        try:
            draw = self._draw(offset, ahead, self._constraint)
        except FirstlightError as error:
            self.failure, draw = error.problems[0], Draw(offset)
        # The next draw can be described without this one's token, unless it depends on the text.
        sampling = self.request.sampling
        penalised = sampling.frequency_penalty or sampling.presence_penalty or draw.prompt_ids
        is_last = self.written + len(ahead) + 1 >= self.request.max_tokens
        is_tied = penalised or self._constraint or is_last
        self.sequence.runs_ahead = self._may_run_ahead and not is_tied
        return draw

    def _draw(self, offset: int, ahead: Tokens, constraint: Constraint | None) -> Draw:
        """For the token after the sequence's own and those `ahead` of them."""
        request, tokens = self.request, self.sequence.tokens
        sampling = request.sampling
        draw = Draw(offset, sampling, top_logprobs=request.logprobs)
        if sampling.temperature:
            draw.uniform = uniform(self._seed, len(tokens) + len(ahead))
        is_early = self.written + len(ahead) < request.params.min_tokens
        if is_early or (constraint and constraint.is_thinking):
            draw.banned = list(request.eos_token_ids | request.stop_token_ids)
        if constraint:
            draw.mask, draw.banned = constraint.mask(self._vocab_size, list(draw.banned)), ()
        if sampling.repetition_penalty != 1:
            draw.prompt_ids = request.prompt_token_ids
        if draw.prompt_ids or sampling.frequency_penalty or sampling.presence_penalty:
            draw.output_ids = [*tokens[self.prompt_length :], *ahead]
        return draw

    def _is_eos(self, token: int) -> bool:
        is_heeded = bool(self._constraint) or not self.request.params.ignore_eos
        return is_heeded and token in self.request.eos_token_ids

    def has_drawn(self, row: int) -> bool:
        """In a pipeline, a sequence can be preempted and redone before its first answer arrives."""
        scored = self._prompt_logprobs
        if scored is not None and row < self.prompt_length - 1:
            return row < len(scored) - 1
        return row < len(self.sequence.tokens) - 1

    def record(self, draw: Draw, drawn: Drawn) -> Update | None:
        if draw.given is not None and self._prompt_logprobs is not None:
            self._prompt_logprobs.append(self._logprobs(drawn))
            self.sequence.reusable = len(self._prompt_logprobs) - 1
            return None
        update = Update(self.request, self.index, drawn.token)
        if self.written == 0 and self.index == 0:
            update.cached_tokens = self.sequence.reused
            update.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
            self.sequence.reusable = None
        if draw.top_logprobs is not None:
            update.logprobs = self._logprobs(drawn)
        self.sequence.tokens.append(drawn.token)
        self._write(update)
        if self._constraint and not update.finish_reason:
            self._constraint.advance(drawn.token)
        return update

    def _write(self, update: Update) -> None:
        """Fills in the token's text, and whether it ends the output."""
        request, params, token = self.request, self.request.params, update.token
        if self._is_eos(token):
            update.finish_reason = "stop"
        elif token in request.stop_token_ids:
            update.finish_reason, update.stop_reason = "stop", token
        elif self.written == request.max_tokens:
            update.finish_reason = "length"
        if not params.detokenize:
            return
        hidden = update.finish_reason == "stop" and not params.include_stop_str_in_output
        text = "" if hidden else self._text.push(token)
        if update.finish_reason:
            text += self._text.flush()
        update.text, stop = self._stops.push(text, active=self.written > params.min_tokens)
        if stop is not None:
            update.finish_reason, update.stop_reason = "stop", stop
        elif update.finish_reason:
            update.text += self._stops.flush()

    def _logprobs(self, drawn: Drawn) -> Logprobs:
        def entry(token: int, logprob: float, rank: int) -> Logprob:
            text = self._tokenizer.token_text(token) if self.request.params.detokenize else None
            return Logprob(logprob, rank, text)

        entries = {drawn.token: entry(drawn.token, drawn.logprob, drawn.rank)}
        for rank, token in enumerate(drawn.top_ids, 1):
            entries[token] = entry(token, drawn.top_logprobs[rank - 1], rank)
        return entries
