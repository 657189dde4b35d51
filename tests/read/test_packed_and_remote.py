"""Compressed, remote and chat files."""

import bz2
import gzip
import json
import lzma
import struct
import threading
import time
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import TESTS, articles_of, sentences, zstd
from transformers import AutoTokenizer

from fastai_lmfast import SourceError, build_store, read_articles

FAULTS = TESTS / "faults"


def lines(source):
    if isinstance(source, bytes):
        Path("t.txt").write_bytes(source)
        source = "t.txt"
    return list(read_articles(source, articles="line"))


@pytest.mark.parametrize("pack", [lzma.compress, bz2.compress, gzip.compress, zstd.compress])
def test_every_stream_is_read_or_the_damage_is_named(pack):
    first, second = pack(b"one\n"), pack(b"two\n" * 100_000)
    for padding in b"", bytes(4):
        assert lines(first + padding + second) == ["one"] + ["two"] * 100_000
    for damaged in b"?" + second[1:], second[:-5]:
        with pytest.raises(SourceError, match="damaged or truncated"):
            lines(first + damaged)


def test_zstd_with_a_long_window_or_a_frame_to_skip():
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    assert lines(packer.compress(b"one\n") + packer.flush()) == ["one"]
    assert lines(struct.pack("<3I", 0x184D2A50, 4, 7) + zstd.compress(b"one\n")) == ["one"]


class Server(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path[1:].partition(".")[0]
        self.send_response(int(name) if name.isdigit() else 200)
        if name == "cut":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        if name == "cut":
            self.wfile.write(gzip.compress("\n".join(sentences(300)).encode())[:1000])
        for _ in range(0 if name == "cut" else 4):
            time.sleep({"slow": 0.3, "stalled": 1.5}.get(name, 0))
            self.wfile.write(b"one\n")

    def log_message(self, *args):
        pass


def test_http(monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr("fastai_lmfast.read.listing.STALL_SECONDS", 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        try:
            assert lines(f"{root}/slow.txt") == lines(f"{root}/t.txt?ids[]=1") == ["one"] * 4
            for name, words in {"stalled": "stopped answering", "cut": "truncated", "403": "403 Forbidden"}.items():
                with pytest.raises(SourceError, match=words) as caught:
                    lines(f"{root}/{name}.txt")
                assert len(str(caught.value)) < 160
        finally:
            server.shutdown()


def test_instruction_and_chat_data():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(list(read_articles(FAULTS / "alpaca.json", text_col=["instruction", "input", "output"]))) == 2
    assert list(read_articles(FAULTS / "pairs.json", field="train", text_col=0)) == [
        "the sail is up",
        "the oven is hot",
    ]
    for options in {}, {"text_col": "messages"}, {"field": "messages", "text_col": "content"}:
        with pytest.raises(SourceError, match=r"conversation.*FastChatDataLoaders"):
            list(read_articles(FAULTS / "messages.jsonl", **options))
    tok = AutoTokenizer.from_pretrained(FAULTS / "bos_tokenizer")
    tok.chat_template = "<s>{% for turn in messages %} {{ turn.content }}{% endfor %}</s>"
    conversations = [json.loads(line)["messages"] for line in (FAULTS / "messages.jsonl").read_text().splitlines()]
    store = build_store([tok.apply_chat_template(turns, tokenize=False) for turns in conversations], tok=tok)
    assert [(ids.count(1), ids.count(2)) for ids in articles_of(store)] == [(1, 1)] * 2
