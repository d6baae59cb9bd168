"""Every pooling route and encoding, over HTTP."""

import json

import pytest
import torch

from scripts.harness.server import WITH_FAULTS, serve, wait_until
from tests.support.pooling import BAD, GOOD, QUERY
from tests.support.replies import RETRIED
from vllm_safe_sampler.check.client import Engine
from vllm_safe_sampler.check.drill import plant_all

pytestmark = pytest.mark.engine

TEXTS = [GOOD[0], BAD, GOOD[1]]
MAX_LENGTH = 32


def post(server, route, **body):
    return server.http.post(route, json={"model": "tiny", **body})


def assert_names(reply, name):
    assert reply.status_code == 500, reply.text
    assert f"invalid_output: for {name}, the model produced NaN" in reply.text
    assert reply.headers["x-should-retry"] == "false"


class TestEmbedder:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, embedder):
        chunks = json.dumps({"enable_chunked_processing": True, "max_embed_len": 200})
        args = f"--max-model-len={MAX_LENGTH}", f"--pooler-config={chunks}"
        with serve(embedder.path, *WITH_FAULTS, *args) as server:
            yield server

    @pytest.mark.parametrize("route", ["/v1/embeddings", "/pooling"])
    @pytest.mark.parametrize("encoding", ["float", "base64", "bytes", "bytes_only"])
    def test_the_failed_input_is_named(self, server, route, encoding):
        assert_names(post(server, route, input=TEXTS, encoding_format=encoding), "input 1")
        healthy = post(server, "/v1/embeddings", input=GOOD, encoding_format=encoding)
        assert healthy.status_code == 200

    @pytest.mark.parametrize(
        ("route", "body", "name"),
        [
            ("/v2/embed", {"texts": TEXTS, "embedding_types": ["binary"]}, "input 1"),
            ("/v1/embeddings", {"input": [GOOD[0] * 9, GOOD[1] * 9 + BAD]}, "input 1"),
            ("/rerank", {"query": QUERY, "documents": TEXTS, "top_n": 1}, "document 1"),
            ("/score", {"text_1": BAD, "text_2": GOOD}, "query 0"),
        ],
        ids=["Cohere", "in chunks", "rerank", "score"],
    )
    def test_other_routes_name_it_as_their_client_would(self, server, route, body, name):
        assert_names(post(server, route, **body), name)

    def test_a_one_off_fault_heals_and_only_that_reply_is_marked(self, server, embedder):
        with (
            server.metric_grows(1, "safe_sampler_retries_total", outcome="healed"),
            server.fault("pooled", steps=[0]),
        ):
            healed = post(server, "/v1/embeddings", input=QUERY).json()
        assert healed["safe_sampler"] == RETRIED
        vector = torch.tensor(healed["data"][0]["embedding"])
        torch.testing.assert_close(vector, embedder.embed(QUERY), atol=1e-4, rtol=0)
        assert "safe_sampler" not in post(server, "/v1/embeddings", input=QUERY).json()

    def test_a_failure_is_counted_and_leaves_the_replica_ready(self, server):
        with (
            server.metric_grows(1, "safe_sampler_errors_total", error="invalid_output"),
            server.metric_grows(1, "vllm:request_success_total", finished_reason="error"),
        ):
            post(server, "/v1/embeddings", input=BAD)
        assert server.http.get("/health_generate").status_code == 200
        assert server.metric("safe_sampler_weight_findings") == 1

    def test_a_finite_output_that_overflows_its_encoding_is_refused(self, server):
        narrow = {"encoding_format": "base64", "embed_dtype": "float16", "use_activation": False}
        assert post(server, "/v1/embeddings", input=GOOD, **narrow).status_code == 200
        with server.fault("pooled", steps=list(range(9)), value=1e5):
            reply = post(server, "/v1/embeddings", input=QUERY, **narrow)
        assert reply.status_code == 400
        assert "embed_dtype float16 cannot hold the output for input 0" in reply.text


class TestReranker:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, reranker):
        extension = "--worker-extension-cls=vllm_safe_sampler.check.extension.DrillExtension"
        with serve(reranker.path, extension) as server:
            yield server

    def test_a_bad_document_is_named_and_not_ranked(self, server, reranker):
        assert_names(post(server, "/rerank", query=QUERY, documents=TEXTS, top_n=1), "input 1")
        assert_names(post(server, "/score", text_1=QUERY, text_2=[BAD]), "input 0")
        assert_names(post(server, "/classify", input=TEXTS), "input 1")
        reply = post(server, "/rerank", query=QUERY, documents=GOOD, top_n=1)
        (best,) = reply.json()["results"]
        assert best["relevance_score"] == pytest.approx(reranker.score(QUERY, GOOD[1]), abs=1e-3)

    def test_the_drills_promises_hold(self, server):
        checks = plant_all([Engine(server.http, 0)], has_tokenizer=True, progress=print)
        assert [check.outcome for check in checks] == ["held"] * 3, "\n".join(map(str, checks))


def test_late_interaction_survives_a_retry_and_frees_a_failed_query(embedder):
    with serve(embedder.path, *WITH_FAULTS, '--pooler-config={"task": "token_embed"}') as server:

        def score(query, document):
            return post(server, "/score", text_1=query, text_2=[document])

        expected = score(QUERY, GOOD[1]).json()["data"]
        for step in 0, 1:  # The query's, and the document's.
            with server.fault("pooled", steps=[step]):
                healed = score(QUERY, GOOD[1]).json()
            assert (healed["data"], healed["safe_sampler"]) == (expected, RETRIED)
        assert_names(score(QUERY, BAD), "document 0")
        assert_names(score(BAD, GOOD[1]), "query 0")
        wait_until(lambda: server.rpc("count_cached_queries") == ["0"])
