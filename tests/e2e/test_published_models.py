"""Trained models through `baton serve`: real Ray, real NIXL, and float32."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers import AutoTokenizer

from benchmarks.server import serving
from tests.support.api import Api, cached_tokens
from tests.support.downloads import GPT_NEO, SMOLLM2
from workers.models.files import locate

TEXT = "".join(f"On day {day} the ship made {day * 37 % 91} miles. " for day in range(200))


def serve(model, *flags):
    folder = str(locate(model, weights=True))
    with serving(model, "--dtype", "float32", "--kv-cache-tokens", "4096", *flags) as server:
        api = Api(server.port, folder)
        api.text = AutoTokenizer.from_pretrained(folder).encode(TEXT)
        yield api


def check_cold_cached_and_concurrent(api):
    prompt = api.text[7:307]
    for cached in 0, 288:
        assert cached_tokens(api.assert_same(api.complete(prompt, max_tokens=12))) == cached
    prompts = [prompt[:200] + api.text[:40], api.text[3:8], api.text[50:83], api.text[100:380]]
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda prompt: api.complete(prompt, max_tokens=12), prompts))
    for answer in answers:
        api.assert_same(answer)
    api.wait_until_clean()
    assert api.total("kv_bytes_sent", "prefill") == api.total("kv_bytes_received", "decode") > 0


class TestSmolLM2:
    @pytest.fixture(scope="class")
    @staticmethod
    def api():
        yield from serve(SMOLLM2)

    def test_the_official_client_gets_sensible_text_through_the_split(self, api):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{api.port}/v1", api_key="none")
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        answer = client.chat.completions.create(model=SMOLLM2, messages=messages, temperature=0)
        assert "Paris" in answer.choices[0].message.content
        assert answer.choices[0].finish_reason == "stop"
        assert api.total("kv_bytes_sent", "prefill") > 0
        assert api.total("generated_tokens", "prefill") == 0

    def test_matches_transformers(self, api):
        check_cold_cached_and_concurrent(api)


class TestGptNeo:
    @pytest.fixture(scope="class")
    @staticmethod
    def api():
        yield from serve(GPT_NEO, "--disaggregate", "always")

    def test_matches_transformers(self, api):
        check_cold_cached_and_concurrent(api)

    def test_61_percent_of_a_long_prompts_kv_travels(self, api):
        before = api.total("kv_bytes_sent")
        api.assert_same(api.complete(api.text[:1200], max_tokens=8))
        full_bytes = 1200 * 12 * 2 * 768 * 4  # tokens, layers, K and V, width, float32
        assert (api.total("kv_bytes_sent") - before) / full_bytes == pytest.approx(0.613, abs=0.001)
