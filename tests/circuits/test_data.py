"""The downloader, against a server of our own on loopback."""

import errno
import hashlib
import io
import socket
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pooch
import pytest
from huggingface_hub.utils import httpx

import circuits
import datasets
from circuits.data import locate
from circuits.evals import readers

CONTENT = b"text,label\n" * 1000


def zipped():
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr(zipfile.ZipInfo("__MACOSX/._inner.csv"), "no")
        file.writestr(zipfile.ZipInfo("folder/inner.csv"), CONTENT)
    return archive.getvalue()


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """The paths that were asked for. The registry is replaced by one set, `own`, on this server."""
    seen, served = [], {"/a.csv": CONTENT, "/b.zip": zipped(), "/wrong.csv": b"other", "/cut.csv": CONTENT}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            body = served.get(self.path, b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if self.path == "/cut.csv" else body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url, sha = f"http://127.0.0.1:{server.server_port}/", {"sha256": hashlib.sha256(CONTENT).hexdigest()}
        files = dict.fromkeys(["a.csv", "wrong.csv", "cut.csv", "gone.csv"], sha)
        files["b.csv"] = {"url": url + "b.zip", "sha256": hashlib.sha256(zipped()).hexdigest()}
        files["down.csv"] = {"url": f"http://127.0.0.1:{closed.getsockname()[1]}/down.csv", **sha}
        monkeypatch.setattr(circuits.data, "bundled", lambda _: {"own": {"url": url, "credit": "ours", "files": files}})
        for name, value in {"CACHE": tmp_path / "cache", "DATA": tmp_path, "OFFLINE": 0}.items():
            monkeypatch.setenv(f"CIRCUITS_{name}", str(value))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield seen
        server.shutdown()


def test_files_are_downloaded_once_and_a_local_copy_comes_first(requests, tmp_path):
    for _ in range(2):
        assert [path.read_bytes() for path in locate("own", "a.csv", "b.csv")] == [CONTENT] * 2
    assert requests == ["/a.csv", "/b.zip"] and len(list((tmp_path / "cache/own").iterdir())) == 2
    (tmp_path / "own").mkdir()
    (tmp_path / "own/a.csv").write_text("mine")
    assert locate("own", "a.csv")[0].read_text() == "mine"


@pytest.mark.parametrize("name", ["wrong.csv", "cut.csv", "gone.csv", "down.csv"])
def test_a_failed_download_says_what_to_do_and_leaves_nothing(requests, tmp_path, name):
    message = (
        "does not have the SHA-256" if name == "wrong.csv" else f"own/{name} is missing.*Put {name} there, from http"
    )
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        locate("own", name)
    assert not list((tmp_path / "cache/own").iterdir())


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interrupt_or_a_full_disk_leaves_nothing(requests, tmp_path, monkeypatch, failure):
    def halfway(self, url, path, _):
        with open(path, "wb") as file:
            file.write(CONTENT[:10])
        raise failure

    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", halfway)
    with pytest.raises(type(failure), match="Free some space" if isinstance(failure, OSError) else None):
        locate("own", "a.csv")
    assert not list((tmp_path / "cache/own").iterdir())


def test_offline_nothing_is_asked_for(requests, tmp_path, monkeypatch):
    monkeypatch.setenv("CIRCUITS_OFFLINE", "1")
    with pytest.raises(FileNotFoundError, match="CIRCUITS_OFFLINE"):
        locate("own", "a.csv")
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        locate("own", "a.csv", data=tmp_path / "typo")
    assert not requests


def test_a_proxy_that_refuses_the_hub_makes_it_unreachable(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", Mock(side_effect=httpx.ProxyError("407 Proxy Authentication")))
    with pytest.raises(circuits.data.Unreachable, match="ProxyError: 407"):
        circuits.data.from_hub("ours", None, "test", target=tmp_path / "dev.tsv")


def test_sets_from_hugging_face_are_written_as_our_readers_expect(tmp_path, monkeypatch):
    def fetched(name, columns, **features):
        rows = datasets.Dataset.from_dict(columns)
        for column, feature in features.items():
            rows = rows.cast_column(column, feature)
        monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
        return circuits.data.from_hub("ours", None, "test", target=tmp_path / name)

    label, text = datasets.ClassLabel(names=["no", "yes"]), datasets.Value("string")
    glue = {"sentence1": ['"A" b', "c"], "sentence2": ["d", "e"], "label": [1, 0], "idx": [0, 1]}
    found = circuits.Labelled.read(fetched("dev.tsv", glue, label=label))
    assert (found.texts, found.labels) == ([('"A" b', "d"), ("c", "e")], ["yes", "no"])
    for name in "classes.txt", "test.csv":
        path = fetched(name, {"label": [1, 0], "title": ["a, b", "c"], "content": ["d", "e"]}, label=label)
    found = circuits.Labelled.read(path)
    assert (found.texts, found.labels) == ([("a, b", "d"), ("c", "e")], ["yes", "no"])
    assert fetched("wiki.test.raw", {"text": ["", " = A = \n"]}).read_text() == " \n = A = \n"
    gold = datasets.ClassLabel(names=["anti-stereotype", "stereotype", "unrelated"])
    item = {
        "target": ["t"],
        "bias_type": ["gender"],
        "sentences": [{"sentence": ["a", "s", "u"], "gold_label": [0, 1, 2]}],
    }
    path = fetched("dev.json", item, sentences={"sentence": [text], "gold_label": [gold]})
    assert readers.stereoset(path).loc[0].tolist() == ["t", "gender", "s", "a", "u"]


def test_the_registry_has_the_checksums_of_the_real_files(data):
    table = circuits.data.catalogue().dropna(subset="sha256")
    assert table["licence"].all() and table["credit"].all() and table["origin"].str.contains("/[0-9a-f]{7,40}/").all()
    whole = table[table["set"].isin(["professions", "crows_pairs", "winobias", "winogender", "onestopenglish"])]
    assert [hashlib.sha256((data / row.set / row.file).read_bytes()).hexdigest() for row in whole.itertuples()] == list(
        whole["sha256"]
    )
