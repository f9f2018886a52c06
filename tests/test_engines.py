"""LLMEngine and AsyncLLMEngine."""

import asyncio
import inspect

import pytest

from firstlight import (
    AsyncEngineArgs,
    AsyncLLMEngine,
    EngineArgs,
    FirstlightError,
    LLMEngine,
    RequestOutputKind,
    SamplingParams,
)
from tests.support.runs import generate

ASKED = {"seed": 3, "n": 2, "max_tokens": 5, "ignore_eos": True, "logprobs": 1}


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_stepping_gives_each_kind_of_output(tiny, llm, kind):
    args = EngineArgs(tiny, max_model_len=64)
    assert (
        args.tensor_parallel_size == 1
        and "logprobs_mode" in inspect.signature(EngineArgs).parameters
    )
    engine, outputs = LLMEngine.from_engine_args(args), []
    for name in ("kept", "dropped"):
        engine.add_request(name, "the fox", SamplingParams(**ASKED, output_kind=kind))
    with pytest.raises(FirstlightError, match="not in use"):
        engine.add_request("kept", "a", SamplingParams())
    engine.abort_request("dropped")
    while engine.has_unfinished_requests():
        outputs += engine.step()
    expected = generate(llm, "the fox", **ASKED).outputs
    lengths = [len(output.outputs[1].token_ids) for output in outputs]
    assert (
        lengths == {"CUMULATIVE": [1, 2, 3, 4, 5], "DELTA": [1] * 5, "FINAL_ONLY": [5]}[kind.name]
    )
    assert [(o.request_id, o.finished) for o in outputs[::-1]] == [
        ("kept", not n) for n in range(len(outputs))
    ]
    if kind is RequestOutputKind.DELTA:
        assert "".join(output.outputs[1].text for output in outputs) == expected[1].text
    else:
        assert outputs[-1].outputs == expected


def test_the_async_engine_on_one_loop_after_another(tiny, llm):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny, max_model_len=1024))

    async def answer(name):
        return [o async for o in engine.generate("the fox", SamplingParams(**ASKED), name)][
            -1
        ].outputs

    async def session():
        endless = engine.generate("a", SamplingParams(max_tokens=1000, ignore_eos=True), "left")
        await anext(endless)
        await endless.aclose()
        await engine.sleep(2)
        with pytest.raises(FirstlightError, match="asleep"):
            await answer("a")
        await engine.wake_up()
        return await asyncio.gather(answer("a"), answer("left"))

    expected = [generate(llm, "the fox", **ASKED).outputs] * 2
    assert asyncio.run(session()) == asyncio.run(session()) == expected
    engine.shutdown()
