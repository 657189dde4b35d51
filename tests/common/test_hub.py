"""Loading from a hub that is slow, gated or absent. The hub is a server on loopback."""

import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import transformers
from huggingface_hub import constants, file_download, hf_api
from learners import weights
from tiny import DF, chat_tok, llama, save_bert

from fastai_lmfast import (
    FastLMDataLoaders,
    FastTextDataLoaders,
    causal_lm_learner,
    sequence_classifier_learner,
    train_classifier,
)
from fastai_lmfast.common.hub import loading_options


@pytest.fixture
def hub(monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        delay, n_requests = 0, 0

        def do_HEAD(self):
            Hub.n_requests += "/model/" in self.path
            time.sleep(self.delay)
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", url := f"http://127.0.0.1:{server.server_port}")
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in constants, file_download:  # before version 1, the client has a copy in the second
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield Hub
        server.shutdown()


def test_the_clients_own_timeout_decides_and_a_hub_that_answers_is_asked_once(hub, monkeypatch):
    hub.delay = 0.5
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    assert loading_options("some/model")["local_files_only"]
    hub.n_requests = 0  # some versions of the client try several times
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
    assert [loading_options(name)["local_files_only"] for name in ("some/model", "other/model")] == [False, False]
    assert hub.n_requests == 1


def test_a_gated_model_says_to_log_in(hub):
    with pytest.raises(ValueError, match=r"gated.*log in"):
        train_classifier(DF, model="some/model")


@pytest.mark.parametrize("is_loaded_by_the_user", [False, True])
def test_no_kernel_is_fetched_for_a_model_on_cuda(is_loaded_by_the_user, monkeypatch):
    "The GPU is simulated: transformers is told that the model's device is CUDA."
    hub_kernels = pytest.importorskip("transformers.integrations.hub_kernels")
    if not hasattr(hub_kernels, "get_device_type"):
        pytest.skip("this transformers fetches no kernel by default")
    for part in llama(len(tok := chat_tok())), tok:
        part.save_pretrained("llama")
    encoder, causal = save_bert(), "llama"
    if is_loaded_by_the_user:
        encoder = transformers.AutoModelForSequenceClassification.from_pretrained(encoder)
        causal = transformers.AutoModelForCausalLM.from_pretrained(causal)
    learners = [
        sequence_classifier_learner(FastTextDataLoaders.from_df(DF, tok_tfm="encoder", bs=8), encoder),
        causal_lm_learner(FastLMDataLoaders.from_files(list(DF.text), tok="llama", bs=2, seq_len=16), causal),
    ]
    monkeypatch.setattr(hub_kernels, "get_device_type", lambda device: "cuda")
    monkeypatch.setattr(socket.socket, "connect", lambda *args: pytest.fail("the hub was asked"))
    for learn in learners:
        before = weights(learn)
        learn.fit(1)
        assert not learn.model.use_kernels
        assert weights(learn) != before
