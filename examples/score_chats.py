"""Scores chat records from 1 to 5, as JSON, under one long prompt that they all share.

The schema makes every answer parse. The prefix cache computes the shared prompt only once.
"""

from __future__ import annotations

import argparse
import json
import random
import time
from collections import Counter

from firstlight import LLM, SamplingParams, StructuredOutputsParams

SCHEMA = {
    "type": "object",
    "properties": {"score": {"type": "integer", "minimum": 1, "maximum": 5}},
    "required": ["score"],
    "additionalProperties": False,
}
RUBRIC = """\
You are cleaning a collection of private chat messages that will be used to fine-tune a model. Each
record is one message and the reply that followed it. Judge whether the reply is worth learning
from, and answer with JSON such as {"score": 3}.

What to look for:
- Relevance. The reply should take up what the message said or asked. Chats are often interleaved,
  so a reply may really belong to an earlier message that you cannot see. Such records are harmful.
- Sense. The reply should be understandable without knowing anything else about the two people.
- Substance. A reply that gives an answer, a reason or a plan teaches more than an acknowledgement.
- Voice. Slang, typing mistakes, missing capitals and emoji are natural in a chat. Do not mark a
  reply down for them, and do not mark one up for being formal.
- Length. Short is fine if short is what the message called for.

What to leave out of your judgement:
- Whether you agree with either person, or like the subject.
- Whether a fact in the reply is true, unless the message itself contradicts it.
- Names, places and times, which may have been replaced to protect the people who wrote them.

The scores:
5. The reply answers the message directly and adds something useful, such as a reason or a detail.
4. The reply answers the message directly, and no more.
3. The reply fits the message, but would fit almost any other message just as well.
2. The reply is only loosely connected with the message, or is hard to understand.
1. The reply has nothing to do with the message, or is empty, or is a notice from the chat program.

Examples:
Message: are we still on for the market tomorrow?
Reply: yes but can we make it ten, the bakery stall sells out by eleven
{"score": 5}

Message: did you lock the back door?
Reply: yes
{"score": 4}

Message: I finally sent off the application
Reply: nice
{"score": 3}

Message: which bus do I take from the station?
Reply: they changed a lot of things last year
{"score": 2}

Message: how was the dentist?
Reply: This message was deleted.
{"score": 1}

Message: can you bring the charger I left at yours?
Reply: it's already in my bag, along with your scarf
{"score": 5}

Message: what should we get her for her birthday?
Reply: the train was late again
{"score": 1}

Now score the record that follows. Write only the JSON."""
# Made up, to stand in for a real export.
EXCHANGES = [
    ("what time does the film start on {day}?", "half past seven, so let's eat before"),
    ("could you feed the cat on {day}?", "of course, is the key still under the pot?"),
    ("I passed the driving test on {day}!", "well done, you can drive next time"),
    ("is the shop open on {day}?", "only until noon"),
    ("shall we go running on {day}?", "my knee still hurts, how about a walk"),
]
FILLERS = ["ok", "haha", "This message was deleted.", "hmm"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


def records(count: int) -> list[str]:
    rng, made = random.Random(0), []
    for number in range(count):
        message, reply = rng.choice(EXCHANGES)
        reply = rng.choice([reply, reply, rng.choice(FILLERS), rng.choice(EXCHANGES)[1]])
        made.append(
            f"Record {number}\nMessage: {message.format(day=rng.choice(DAYS))}\nReply: {reply}"
        )
    return made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, default=200)
    parser.add_argument("--prefix-caching", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()

    llm = LLM(args.model, max_model_len=2048, enable_prefix_caching=args.prefix_caching)
    wanted = StructuredOutputsParams(json=SCHEMA, disable_any_whitespace=True)
    params = SamplingParams(temperature=0, max_tokens=32, structured_outputs=wanted)
    conversations = [
        [{"role": "system", "content": RUBRIC}, {"role": "user", "content": record}]
        for record in records(args.records)
    ]
    started = time.perf_counter()
    outputs = llm.chat(conversations, params)
    seconds = time.perf_counter() - started

    scores = Counter(json.loads(output.outputs[0].text)["score"] for output in outputs)
    tokens = sum(len(output.prompt_token_ids) for output in outputs)
    cached = sum(output.num_cached_tokens for output in outputs)
    print(f"{scores.total()} rows parsed, with scores {dict(sorted(scores.items()))}")
    print(f"{len(outputs) / seconds:.2f} records/s; {cached:,} of {tokens:,} tokens from the cache")


if __name__ == "__main__":
    main()
