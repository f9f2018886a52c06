"""The flags of vLLM's that shape a server's prompts, replies and headers."""

import json

import httpx
import pytest

from firstlight import LLM
from tests.support.servers import serving, serving_here

TEMPLATE = "{{ messages[0].content }}|{{ reasoning_effort }}|{{ tools | length if tools else 0 }}"
TOOLS = [{"type": "function", "function": {"name": "f"}}]
ORIGIN = "https://a.example"


@pytest.fixture(scope="module")
def http(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    llm = LLM(
        tiny,
        max_model_len=256,
        generation_config=folder,
        chat_template=TEMPLATE,
        chat_template_content_format="openai",
        response_role="bot",
        reasoning_effort_map={"medium": "low"},
        exclude_tools_when_tool_choice_none=True,
        return_tokens_as_token_ids=True,
        allowed_origins=[ORIGIN],
        allowed_methods=["POST"],
        allowed_headers=["X-Mine"],
        allow_credentials=True,
        disable_fastapi_docs=True,
    )
    with (
        serving_here(llm.llm_engine.core) as url,
        httpx.Client(base_url=url, trust_env=False) as client,
    ):
        yield client


def chat(http, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True, **fields}
    return http.post("/v1/chat/completions", json=body).raise_for_status().json()


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"reasoning_effort": "medium", "tools": TOOLS, "tool_choice": "none"}, "|low|0"),
        ({"reasoning_effort": "high", "tools": TOOLS, "tool_choice": "required"}, "|high|1"),
    ],
)
def test_the_prompt(http, fields, ending):
    ids = chat(http, return_token_ids=True, **fields)["prompt_token_ids"]
    prompt = http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert prompt == "[{'type': 'text', 'text': 'Hi'}]" + ending


def test_the_reply(http):
    [choice] = chat(http, logprobs=True)["choices"]
    assert choice["message"]["role"] == "bot"
    assert [own["token"][:9] for own in choice["logprobs"]["content"]] == ["token_id:"] * 3
    [choice] = chat(http, logprobs=True, return_tokens_as_token_ids=False)["choices"]
    assert not choice["logprobs"]["content"][0]["token"].startswith("token_id:")


def test_what_a_web_page_may_do(http):
    def asks(method, header):
        headers = {"Origin": ORIGIN, "Access-Control-Request-Method": method}
        return http.options(
            "/v1/models", headers=headers | {"Access-Control-Request-Headers": header}
        )

    assert asks("POST", "X-Mine").headers["access-control-allow-credentials"] == "true"
    cases = [("POST", "X-Mine"), ("GET", "X-Mine"), ("POST", "X-Other")]
    assert [asks(*case).status_code for case in cases] == [200, 400, 400]
    assert http.get("/openapi.json").status_code == 404


@pytest.mark.parametrize("flags", [[], ["--disable-uvicorn-access-log"]])
def test_the_access_log(tiny, flags):
    with serving(tiny, "--max-model-len=64", "--uvicorn-log-level=info", *flags) as server:
        httpx.get(f"{server.url}/health", trust_env=False)
        server.process.terminate()
        assert ("GET /health" in server.process.stderr.read()) == (not flags)
