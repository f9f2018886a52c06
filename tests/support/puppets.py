"""Models that say what a test tells them to, and their replies through the real openai client."""

import json

import openai

from firstlight import LLM
from tests.support.checkpoints import EOS

ASK = [{"role": "user", "content": "Weather in Oslo?"}]


class Puppet:
    """A server whose model begins with a script, wherever a grammar allows that."""

    def __init__(self, folder, **options):
        self.llm, self.script = LLM(folder, served_model_name="m", **options), []
        step = self.llm.llm_engine.core.runner.step

        def scripted(chunks):
            [samples] = [chunk.samples for chunk in chunks]
            sampled = step(chunks)
            if sampled and self.script:
                token, mask = self.script.pop(0), samples[0].mask
                assert mask is None or mask[token >> 3] >> (token & 7) & 1
                return [sampled[0]._replace(token=token)]
            return sampled

        self.llm.llm_engine.core.runner.step = scripted

    def tokens(self, text, rng=None):
        """With `rng`, the text is tokenised in pieces, so that its markers fall apart too."""
        cuts = sorted(rng.sample(range(len(text)), len(text) // 5)) if rng else []
        pieces = (text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True))
        return [token for piece in pieces for token in self.llm.get_tokenizer().encode(piece)]


def summary(choice):
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    extra = message.model_extra
    assert extra.get("reasoning") == extra.get("reasoning_content")
    return extra.get("reasoning"), message.content or None, calls, choice.finish_reason


def both_ways(client, before=lambda: None, **request):
    """The plain reply, once a stream that the client has joined is seen to equal it."""
    request = {"model": "m", "messages": ASK, "seed": 1, "max_tokens": 400} | request
    before()
    plain = client.chat.completions.create(**request)
    before()
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)
    joined = state.current_completion_snapshot
    assert list(map(summary, joined.choices)) == list(map(summary, plain.choices))
    return plain.choices


def scripted(puppet, text):
    return lambda: puppet.script.__init__([*puppet.tokens(text), EOS])
