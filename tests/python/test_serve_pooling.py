"""/v1/embeddings and /v1/rerank, with the `openai` client."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from pooling_models import count_tokens, save_bert
from served import Server
from test_pooling import TEXTS, embed
from transformers import BertForSequenceClassification


def test_embeddings(forerun, tmp_path, device):
    expected = embed(forerun, save_bert(tmp_path), TEXTS, "--device", device).numpy()
    with Server(forerun, tmp_path, "--device", device, "--served-model-name", "m") as server:
        create = server.openai().embeddings.create
        for options in ({}, {"encoding_format": "float"}):  # the client's default is base64
            answer = create(model="m", input=TEXTS, **options)
            assert np.array_equal(np.float32([each.embedding for each in answer.data]), expected)
            assert (answer.object, answer.model) == ("list", "m")
            assert (
                answer.usage.prompt_tokens
                == answer.usage.total_tokens
                == sum(count_tokens(tmp_path, t) for t in TEXTS)
            )
        with ThreadPoolExecutor(4) as pool:
            alone = list(pool.map(lambda text: create(model="m", input=text).data[0].embedding, TEXTS))
        assert np.array_equal(np.float32(alone), expected)
        assert len(create(model="m", input=["a b"] * 2048, dimensions=3).data) == 2048

        with pytest.raises(openai.BadRequestError, match="at index 1: the input has 302 tokens") as error:
            create(model="m", input=["a", "a " * 300])
        assert error.value.code == "context_length_exceeded"
        assert "use /v1/embeddings" in server.refusal("/v1/completions", {"prompt": "a"})["message"]
        assert (
            server.post("/detokenize", server.post("/tokenize", {"prompt": "Ab, c"}))["prompt"]
            == "[CLS] ab, c [SEP]"
        )
        server.wait_for_rest()


def test_a_long_request_holds_up_no_other_and_ends_when_its_client_hangs_up(forerun, tmp_path):
    with Server(forerun, save_bert(tmp_path), "--max-batch", 1) as server:
        connection = server.send("/v1/embeddings", {"input": ["a " * 198] * 2048})
        server.wait_for(num_requests_running=1)
        assert len(server.post("/v1/embeddings", {"input": "a"})["data"]) == 1  # it overtakes them
        connection.close()
        assert server.wait_for_rest()["prompt_tokens_total"] < 2048 * 200


def test_rerank(forerun, tmp_path):
    with Server(forerun, save_bert(tmp_path, BertForSequenceClassification)) as server:
        body = {"query": "abc", "documents": TEXTS}
        answer = server.openai().post("/rerank", cast_to=object, body=body)
        results = answer["results"]
        scores = [each["relevance_score"] for each in results]
        assert scores == sorted(set(scores), reverse=True) and len(scores) == len(TEXTS)
        assert all(each["document"] == {"text": TEXTS[each["index"]]} for each in results)
        assert answer["usage"]["total_tokens"] == sum(count_tokens(tmp_path, "abc", text) for text in TEXTS)

        wrapped = {"documents": [{"text": text} for text in TEXTS], "top_n": 2, "return_documents": False}
        best = [{key: each[key] for key in ("index", "relevance_score")} for each in results[:2]]
        assert server.post("/v2/rerank", body | wrapped)["results"] == best
        for changes, cause in [
            ({"query": None}, "query"),
            ({"documents": ["a", 1]}, "documents[1]"),
            ({"top_n": -1}, "top_n"),
            ({"instruction": "a"}, "takes no instruction"),
            ({"query": "a" * 40_000, "documents": ["a"] * 2000}, "send fewer documents"),
        ]:
            assert cause in server.refusal("/v1/rerank", body | changes)["message"]
        assert "use /v1/rerank" in server.refusal("/v1/embeddings", {"input": "a"})["message"]
