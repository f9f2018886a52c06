"""Vision encoders against transformers, on each backend and split."""

import random

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from benchmarks import full_size
from firstlight import LLM, SamplingParams, plan
from firstlight.checkpoint import locate
from firstlight.inputs.images import PendingImage
from tests.support import vision
from tests.support.checkpoints import copy_checkpoint, edit_json, edit_tensors
from tests.support.runs import all_logprobs, generate, logprobs_of, random_tokens
from tests.support.servers import client_of, serving
from tests.support.vision import IMAGE, asking, file_of, image, part, prompt_with

KINDS = ["qwen3_vl", "qwen3_vl_moe", "idefics3"]
IMAGES = [image(90, 61), image(17, 30, seed=1)]
ROUNDING = 2e-4


def errors(folder, images=IMAGES, truth=None, **options):
    """The mean error at each position."""
    options = {"max_model_len": 256, "max_num_seqs": 1, "max_logprobs": -1} | options
    llm = LLM(folder, **options)
    tokens, ours = logprobs_of(llm, prompt_with(images), 4)
    if options.get("backend") != "reference":
        runner, planned = (
            llm.llm_engine.core.runner,
            [r.total_bytes - r.reserve_bytes for r in llm.plan.fit.ranks],
        )
        assert planned == (
            runner.allocated_bytes if planned[1:] else [runner.backend.allocated_bytes()]
        )
    return np.abs(ours - vision.true_logprobs(truth or folder, tokens, images)).mean(axis=1)


@pytest.mark.parametrize("kind", KINDS)
def test_two_images_match_transformers(seeing, kind, isa):
    assert errors(seeing(kind), cpu_isa=isa).max() < ROUNDING


def test_experts_in_the_other_axis_order(seeing, tmp_path):
    folder = copy_checkpoint(seeing("qwen3_vl_moe"), tmp_path / "model")
    edit_tensors(
        folder, lambda t: t.update({n: t[n].mT.contiguous() for n in t if ".experts." in n})
    )
    assert errors(folder, truth=seeing("qwen3_vl_moe")).max() < ROUNDING


@pytest.mark.parametrize(
    ("section", "change"),
    [
        ("vision_config", {"hidden_act": "gelu"}),
        ("vision_config", {"deepstack_visual_indexes": [0, 2]}),
        ("vision_config", {"rope_parameters": {"rope_theta": 9000}}),
        (
            "text_config",
            {"rope_scaling": vision.MROPE["rope_parameters"] | {"mrope_section": [7, 4, 5]}},
        ),
    ],
    ids=str,
)
def test_a_slightly_different_model_does_not(seeing, section, change):
    assert errors(seeing("qwen3_vl"), hf_overrides={section: change}).max() > ROUNDING


def test_features_for_the_last_layer(tmp_path):
    vision.write_vision_model(tmp_path, "qwen3_vl", text={"num_hidden_layers": 2})
    assert errors(tmp_path, tensor_parallel_size=2).max() < ROUNDING


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_vl", {"backend": "reference"}),
        ("idefics3", {"backend": "reference", "tensor_parallel_size": 2}),
        ("idefics3", {"tensor_parallel_size": 4}),
        ("qwen3_vl_moe", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("qwen3_vl", {"pipeline_parallel_size": 3, "max_num_batched_tokens": 10}),
    ],
    ids=str,
)
def test_the_reference_and_splits(seeing, kind, options):
    assert errors(seeing(kind), **options).max() < ROUNDING


CUDA = {"backend": "cuda", "dtype": "float16"}


@pytest.mark.exhaustive
def test_the_gpu_kernels_on_two_ranks(seeing):
    images = [image(40, 33), image(9, 20, seed=1)]
    assert errors(seeing("qwen3_vl"), images, **CUDA, tensor_parallel_size=2).mean() < 2.0**-11 * 12


@pytest.mark.parametrize("kind", KINDS)
def test_older_gpus(seeing, old_gpu, kind):
    assert np.median(errors(seeing(kind), **CUDA, max_num_batched_tokens=32)) < 2.0**-11 * 12


@pytest.mark.parametrize("kind", KINDS)
def test_the_language_model_alone(seeing, kind, tmp_path):
    folder = copy_checkpoint(seeing(kind), tmp_path / "model")
    edit_tensors(folder, lambda t: t.pop(next(name for name in t if "patch_embed" in name)))
    assert [problem.code for problem in plan(folder).problems] == ["missing-tensor"]
    options = {"language_model_only": True, "max_model_len": 64}
    tokens, ours = all_logprobs(folder, random_tokens(40, vocab=IMAGE), 1, **options)
    with torch.no_grad():
        theirs = vision.load(seeing(kind))(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)
    np.testing.assert_allclose(ours, theirs, atol=ROUNDING)


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "idefics3"])
def test_bits_survive_chunks_preemption_and_the_prefix_cache(seeing, kind):
    prompts = [prompt_with([image(64, 64, seed), IMAGES[1]]) for seed in (0, 1, 2, 0)]
    params = SamplingParams(max_tokens=40, ignore_eos=True, seed=1, logprobs=2, n=2)

    def run(**options):
        llm = LLM(seeing(kind), max_model_len=224, **options)
        return llm, [output.outputs for output in llm.generate(prompts, params, use_tqdm=False)]

    llm, expected = run(enable_prefix_caching=False)
    assert expected[0] == expected[3] != expected[1]
    assert run()[1] == expected
    small = {"kv_cache_memory_bytes": 7 * llm.plan.memory.block_bytes, "max_num_batched_tokens": 13}
    tight, outputs = run(**small, limit_mm_per_prompt={"image": 2})
    assert outputs == expected and tight.llm_engine.core.scheduler.preemptions


def test_an_image_is_known_by_its_content(seeing):
    llm, seen = LLM(seeing("qwen3_vl"), max_model_len=256), []
    features = llm.llm_engine.core.features
    encode, features._encode = features._encode, lambda view: seen.append(view) or encode(view)
    first, touched = image(64, 64), image(64, 64)
    touched.putpixel((63, 63), (0, 0, 0))
    images = (first, np.asarray(first), touched, first.resize((128, 32)))
    cached = [generate(llm, prompt_with([own])).num_cached_tokens for own in images]
    assert cached == [0, 64, 0, 0] and len(seen) == 3


@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3"])
def test_a_trainers_prompt_has_its_placeholders_expanded_already(seeing, kind):
    llm = LLM(seeing(kind), max_model_len=256)
    first = generate(llm, prompt_with(IMAGES), seed=0)
    again = {"prompt_token_ids": first.prompt_token_ids, "multi_modal_data": {"image": IMAGES}}
    assert generate(llm, again, seed=0).outputs == first.outputs
    with pytest.raises(ValueError, match="placeholders for 2 images"):
        generate(llm, again | {"multi_modal_data": {"image": [IMAGES[0], image(9, 90)]}})


@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3"])
def test_any_size_is_scaled_as_transformers_does_and_within_the_plan(seeing, kind):
    folder, rng = seeing(kind), random.Random(0)
    preprocessing = plan(folder).plan.preprocessing
    for _ in range(150):
        own = image(*(round(2 ** rng.uniform(0, 9)) for _ in range(2)))
        views = [view for row in PendingImage(own, preprocessing).views() for view in row]
        tokens = sum(view.width * view.height for view in views) // preprocessing.cell**2
        assert 0 < tokens <= preprocessing.image_tokens
        if max(own.size) < 30 * min(own.size):
            theirs = vision.inputs(folder, [0], [own])["pixel_values"].numpy()
            rgb = np.frombuffer(b"".join(view.rgb for view in views), np.uint8).reshape(-1, 3)
            assert tokens * preprocessing.cell**2 * 3 * (1 + (kind != "idefics3")) == theirs.size
            assert (rgb * preprocessing.scales + preprocessing.shifts).mean() == pytest.approx(
                theirs.mean(), abs=1e-5
            )


def test_the_encoder_is_a_line_in_the_plan(tmp_path):
    folder = full_size.write_config(tmp_path, full_size.QWEN3_VL_30B)

    def planned(**options):
        return plan(folder, **{"gpu": "H200", "max_model_len": 32768} | options)

    def encoder_bytes(**options):
        return sum(planned(**options).plan.memory.encoder.values())

    assert "% encoder" in str(planned()) and "16,384 tokens, or 17 megapixels" in str(planned())
    quarter = pytest.approx(encoder_bytes() / 4, rel=0.01)
    assert encoder_bytes(mm_processor_kwargs={"max_pixels": 2**22}) == quarter
    assert encoder_bytes(max_model_len=4096) == quarter
    assert "encoder" not in str(planned(limit_mm_per_prompt={"image": 0})).replace(str(folder), "")
    tight = planned(gpu="H100", gpu_memory_utilization=0.81)
    assert any("max_pixels" in own.command for own in tight.alternatives)
    for wrong in ({"max_pixels": "many"}, {"crop": 1}, {"size": 3}):
        assert next(iter(wrong)) in str(planned(mm_processor_kwargs=wrong).problems[0])


def test_each_of_the_encoders_buffers_is_used_to_its_end(seeing):
    llm = LLM(seeing("qwen3_vl"), max_model_len=256)
    generate(llm, prompt_with([image(64, 64)]))
    for name, memory in llm.llm_engine.core.runner.backend.vision_buffers.items():
        assert np.flatnonzero(memory)[-1] > 0.98 * len(memory), name


def test_the_processors_settings_in_either_file_or_neither(seeing, tmp_path):
    folder = copy_checkpoint(seeing("qwen3_vl"), tmp_path / "model")
    expected, file = plan(folder).plan.preprocessing, folder / "preprocessor_config.json"
    edit_json(file, patch_size=14)
    assert "patch_size" in plan(folder).problems[0].what
    edit_json(file, patch_size=4)
    (folder / "processor_config.json").write_text(f'{{"image_processor": {file.read_text()}}}')
    file.unlink()
    assert plan(folder).plan.preprocessing == expected
    (folder / "processor_config.json").unlink()
    assert "no preprocessor_config.json" in " ".join(plan(folder, max_model_len=64).notes)


def test_smolvlm_matches_transformers_and_describes_an_image():
    source = locate(vision.SMOLVLM, None)
    source.fetch_weights()
    sign = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(sign).ellipse((100, 50, 300, 250), fill="red")
    messages, size = (
        asking(part(file_of(sign)), text="What is drawn here?"),
        {"longest_edge": 512},
    )
    with serving(source.folder, "--served-model-name=m", "--dtype=float32") as server:
        extra = {"mm_processor_kwargs": {"size": size}, "return_token_ids": True}
        reply = client_of(server.url).chat.completions.create(
            model="m",
            messages=messages,
            temperature=0,
            max_tokens=12,
            logprobs=True,
            extra_body=extra,
        )
    [choice] = reply.choices
    assert "circle" in choice.message.content

    processor = transformers.AutoProcessor.from_pretrained(source.folder)
    text = processor.apply_chat_template(
        asking({"type": "image"}, text="What is drawn here?"), add_generation_prompt=True
    )
    given = processor(text=text, images=[sign], size=size, return_tensors="pt")
    assert given["input_ids"][0].tolist() == reply.prompt_token_ids
    ids = torch.tensor([reply.prompt_token_ids + choice.token_ids[:-1]])
    with torch.no_grad():
        logits = vision.load(source.folder)(ids, pixel_values=given["pixel_values"]).logits
    best = logits[0, -len(choice.token_ids) :].log_softmax(-1).max(-1)
    assert best.indices.tolist() == choice.token_ids
    assert [own.logprob for own in choice.logprobs.content] == pytest.approx(
        best.values.tolist(), abs=2e-3
    )
