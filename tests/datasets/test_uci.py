import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from sklaplace.datasets import UCI_NAMES, _uci, load_uci

CONTENT = "".join(f" {i}\t{2 * i} {-i} 7\n" for i in range(10)).encode() + b"\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        mode = self.server.mode
        if mode == "silent":
            self.server.finished.wait(5)
            return
        if mode == "404":
            self.send_error(404)
            return
        body = {"corrupt": CONTENT.replace(b"7", b"8"), "long": CONTENT * 2}.get(mode, CONTENT)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:20] if mode == "truncated" else body)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Every test's downloads go to this server on loopback, and into a scratch cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.mode, server.requests, server.finished = "good", [], threading.Event()
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        monkeypatch.setattr(_uci, "_URL", f"http://127.0.0.1:{server.server_port}/{{folder}}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield server
        server.finished.set()
        server.shutdown()
        thread.join()


@pytest.fixture
def cached(monkeypatch, tmp_path):
    """Make yacht stand for CONTENT, and return where its download is kept."""
    source = _uci._Source("toy", 2, len(CONTENT), hashlib.sha256(CONTENT).hexdigest())
    monkeypatch.setitem(_uci._SOURCES, "yacht", source)
    monkeypatch.delenv("SKLAPLACE_DATA", raising=False)
    return tmp_path / "cache/sklaplace/uci/yacht.txt"


def write(path, content):
    path.parent.mkdir(parents=True)
    path.write_bytes(content)


def test_downloads_once_and_never_writes_to_data_home(server, cached, tmp_path, capsys):
    for _ in range(2):
        X, y = load_uci("yacht", data_home=tmp_path / "home", return_X_y=True)
        assert X.tolist() == [[i, 2 * i] for i in range(10)]
        assert y.tolist() == [-i for i in range(10)]
    assert server.requests == ["/toy"]
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [cached]
    assert capsys.readouterr() == ("", "")


def test_progress(cached, capsys):
    load_uci("yacht", progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("corrupt", "corrupt.*checksum"),
        ("long", "corrupt.*checksum"),
        ("truncated", "cut short.*has 20 bytes"),
        ("404", "404"),
        ("silent", "timed out"),
    ],
)
def test_a_failed_download_leaves_nothing(server, cached, tmp_path, mode, message):
    server.mode = mode
    with pytest.raises(OSError, match=f"{message}.*SKLAPLACE_DATA"):
        load_uci("yacht", timeout=0.1 if mode == "silent" else 30)
    assert not list(tmp_path.iterdir())


def test_a_damaged_cache_is_replaced(cached):
    write(cached, CONTENT[:30])
    with pytest.raises(FileNotFoundError, match="no intact"):
        load_uci("yacht", download_if_missing=False)
    assert len(load_uci("yacht").data) == 10
    assert cached.read_bytes() == CONTENT


def test_a_cache_that_cannot_be_written_only_warns(cached):
    cached.mkdir(parents=True)
    with pytest.warns(UserWarning, match="XDG_CACHE_HOME"):
        assert len(load_uci("yacht").data) == 10
    assert list(cached.parent.iterdir()) == [cached]


@pytest.mark.parametrize("changed", [CONTENT.replace(b"\n", b"\r\n"), CONTENT[:-12], b""])
def test_data_home_comes_first_and_a_changed_file_is_refused(
    server, cached, tmp_path, monkeypatch, changed
):
    write(tmp_path / "good/uci/yacht.txt", CONTENT)
    write(tmp_path / "bad/uci/yacht.txt", changed)
    monkeypatch.setenv("SKLAPLACE_DATA", str(tmp_path / "bad"))
    assert len(load_uci("yacht", data_home=str(tmp_path / "good")).data) == 10
    with pytest.raises(OSError, match=r"yacht\.txt is not the published file.*checksum.*Replace"):
        load_uci("yacht")
    assert not server.requests


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"one of .*'boston'.*'housing'"):
        load_uci("housing")
    with pytest.raises(ValueError, match="timeout"):
        load_uci("yacht", timeout=0)


SHAPES = {
    "boston": (506, 13),
    "concrete": (1030, 8),
    "energy": (768, 8),
    "kin8nm": (8192, 8),
    "naval": (11934, 16),
    "power": (9568, 4),
    "protein": (45730, 9),
    "wine": (1599, 11),
    "yacht": (308, 6),
}


@pytest.mark.parametrize("name", UCI_NAMES)
def test_real_data_and_standard_splits(data_home, name):
    dataset = load_uci(name, data_home=data_home, download_if_missing=False)
    n, d = SHAPES[name]
    first = (data_home / f"uci/{name}.txt").read_text().split()[: d + 1]
    assert dataset.data.shape == (n, d)
    assert [*dataset.data[0], dataset.target[0]] == [float(cell) for cell in first]
    assert ("racial" in dataset.DESCR) == (name == "boston")
    assert len(dataset.splits) == (5 if name == "protein" else 20)
    rng = np.random.RandomState(1)
    for train, test in dataset.splits:
        assert len(train) == round(0.9 * n)
        np.testing.assert_array_equal(np.r_[train, test], rng.choice(n, n, replace=False))
