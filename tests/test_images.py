"""Images as people have them, and where a server may get them from.

Nothing here leaves loopback: a mock resolves the names, and another makes the connections.
"""

import base64
import http.server
import socket
import struct
import threading
import time
import zlib
from types import SimpleNamespace
from urllib.parse import unquote

import httpx
import numpy as np
import pytest
from PIL import Image

from firstlight import LLM, FirstlightError, SamplingParams
from firstlight.inputs import media
from firstlight.inputs.images import as_rgb, open_image
from tests.support.runs import generate
from tests.support.servers import serving_here
from tests.support.vision import asking, file_of, image, part

IMAGE = image(48, 32)
PNG = file_of(IMAGE)
GREY = IMAGE.convert("L")


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(IMAGE.rotate(90, expand=True), "JPEG", exif=exif, quality=98, subsampling=0)


def half_clear(mode):
    """The hidden half is black underneath."""
    values = np.array(IMAGE.convert("RGBA"))
    values[:16] = 0
    return Image.fromarray(values).convert(mode)


def on_white(image):
    values = np.array(image.convert("RGB"))
    values[:16] = 255
    return Image.fromarray(values)


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (PNG, IMAGE),
        (turned(), IMAGE),
        (file_of(IMAGE.convert("CMYK"), "JPEG", quality=98), IMAGE),
        (file_of(IMAGE, "WEBP", lossless=True), IMAGE),
        (file_of(GREY, "GIF", save_all=True, append_images=[image(48, 32, 1)]), GREY),
        (file_of(GREY), GREY),
        (file_of(Image.fromarray(np.asarray(GREY).astype("u2") * 257)), GREY),
        (file_of(half_clear("RGBA")), on_white(IMAGE)),
        (file_of(half_clear("LA")), on_white(GREY)),
        (file_of(half_clear("L"), "GIF", transparency=0), on_white(GREY)),
    ],
    ids=range(10),
)
def test_it_is_seen_as_a_viewer_shows_it(data, shown):
    ours = np.asarray(as_rgb(open_image(data)), int)
    assert np.abs(ours - np.asarray(shown.convert("RGB"))).mean() < 1.5


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.fixture(scope="module")
def post(seeing):
    llm = LLM(seeing("qwen3_vl"), max_model_len=200, limit_mm_per_prompt={"image": 4})
    with serving_here(llm.llm_engine.core) as url:

        def send(messages, route="/v1/chat/completions", **fields):
            fields |= {"max_tokens": 1} if "chat" in route else {}
            return httpx.post(url + route, json={"messages": messages, **fields})

        yield send


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("messages", "words"),
    [
        (asking(part(b"<html>")), "unreadable"),
        (asking(part(PNG[:200])), "damaged"),
        (asking(part(file_of(IMAGE, "TIFF"))), "PNG, JPEG"),
        (asking(part(claiming(10_000, 10_000))), "67,108,864 pixels"),
        (asking(part(claiming(2**30, 2**30))), "67,108,864 pixels"),
        (asking(part("data:image/png;base64,A")), "image_url"),
        (asking(part("/etc/hostname")), "a data:, file:"),
        (asking(part("file:///etc/hostname")), "--allowed-local-media-path"),
        (asking({"type": "image_url", "image_url": None}), "unreadable"),
        (asking({"type": "video_url", "video_url": {"url": "data:,"}}), "video"),
        (asking(*[part(PNG)] * 5), "--limit-mm-per-prompt"),
        (asking(*[part(file_of(image(64, 64)))] * 4), "maximum context length"),
        (asking(part(PNG), text="<image>"), "2 placeholders for 1 image"),
    ],
    ids=range(13),
)
def test_a_bad_one_gets_a_400(post, messages, words):
    reply = post(messages)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_any_damage_gets_an_answer_or_a_refusal():
    rng, refusals = np.random.default_rng(0), 0
    for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP") * 60:
        data = np.frombuffer(file_of(IMAGE, kind), np.uint8).copy()
        data[rng.integers(0, 120, 2)] = rng.integers(0, 256, 2)
        try:
            assert as_rgb(open_image(data.tobytes())).mode == "RGB"
        except FirstlightError:
            refusals += 1
    assert 50 < refusals < 290


def test_sizes_and_their_tokens(post):
    def tokens(*parts, **fields):
        count = post(asking(*parts), **fields).json()["usage"]["prompt_tokens"]
        assert post(asking(*parts), "/tokenize", **fields).json()["count"] == count
        return count - post(asking()).json()["usage"]["prompt_tokens"] - 2 * len(parts)

    assert tokens(part(PNG), part(file_of(image(1, 1)))) == 6 * 4 + 2 * 2
    assert tokens(part(file_of(image(1, 60_000)))) == 64
    assert tokens(part(PNG), mm_processor_kwargs={"max_pixels": 400}) == 3 * 2
    assert post(asking(part(PNG)), mm_processor_kwargs={"max_pixels": 10**6}).status_code == 400
    assert post(asking(part(PNG)), truncate_prompt_tokens=9).status_code == 400


def test_in_python(seeing, llm):
    seer, params = LLM(seeing("idefics3"), max_model_len=200), SamplingParams(seed=0, max_tokens=3)
    parts = [
        part(PNG),
        {"type": "image_pil", "image_pil": IMAGE},
        {"type": "image", "image": PNG},
    ]
    first, *others = seer.chat(list(map(asking, parts)), params, use_tqdm=False)
    assert all(other.outputs == first.outputs for other in others)
    assert (
        "fox" in seer.chat([{"role": "user", "content": "fox"}], params, use_tqdm=False)[0].prompt
    )
    with pytest.raises(FirstlightError, match="video"):
        generate(seer, {"prompt": "a", "multi_modal_data": {"video": []}})
    with pytest.raises(FirstlightError, match="only text"):
        llm.chat(asking(part(PNG)))


def test_data_urls_however_they_are_padded():
    text = base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    assert media.Media(None, ()).read(f"DATA:image/png;base64,{text[:9]}\n{text[9:]}") == PNG


def test_local_files_stay_within_their_folder(tmp_path):
    (allowed := tmp_path / "images").mkdir()
    (allowed / "a b.png").write_bytes(PNG)
    (tmp_path / "images2").write_bytes(PNG)
    (allowed / "link").symlink_to(tmp_path / "images2")
    reader = media.Media(str(allowed), ())
    assert reader.read((allowed / "a b.png").as_uri()) == PNG
    for outside in ("2", "/../images2", "/%2e%2e/images2", "/link", "/../absent"):
        with pytest.raises(FirstlightError, match="within the allowed folder"):
            reader.read(allowed.as_uri() + outside)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.headers["Host"].partition(":")[0])
        action, _, rest = unquote(self.path[1:]).partition("/")
        self.send_response({"to": 302, "loop": 307, "absent": 404}.get(action, 200))
        self.send_header("Location", rest or "/loop")
        self.end_headers()
        try:
            for _ in range(200 if action in ("slow", "endless") else 0):
                self.wfile.write(b"x" * (1 if action == "slow" else 2**20))
                time.sleep(0.02 * (action == "slow"))
            self.wfile.write(PNG)
        except OSError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def web(monkeypatch):
    public = "93.184.216.34"
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.asked, dialled = [], []
    names = {"public.test": [[public]], "inside.test": [["127.0.0.1"]]}
    names |= {"mixed.test": [[public, "10.0.0.1"]], "fickle.test": [[public], ["127.0.0.1"]]}

    def resolve(host, port, **_):
        turns = names.get(host, [[host]])
        return [(0, 0, 0, "", (own, port)) for own in (turns.pop(0) if turns[1:] else turns[0])]

    def connect(address, timeout):
        dialled.append(address[0])
        link = socket.socket()
        link.connect(server.server_address)
        return link

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "create_connection", connect)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield SimpleNamespace(asked=server.asked, dialled=dialled, public=public)
    server.shutdown()
    server.server_close()


def test_a_public_host_is_fetched_at_the_address_that_was_checked(web):
    assert media.Media(None, ()).read("http://public.test/to/http://fickle.test/a é") == PNG
    assert web.asked == ["public.test", "fickle.test"] and web.dialled == [web.public] * 2


@pytest.mark.parametrize(
    "host",
    [
        *("inside.test", "mixed.test", "public.test@127.0.0.1"),
        *("0.0.0.0", "192.168.1.1", "169.254.1.1", "100.64.0.1", "224.0.0.1"),
        *("[::1]", "[fe80::1]", "[fd00::1]"),
        *("[::ffff:10.0.0.1]", "[64:ff9b::a00:1]", "[2002:a00:1::]"),
    ],
)
def test_a_private_one_is_not_even_after_a_redirect(web, host):
    for url in (f"http://{host}/", f"http://public.test/to/http://{host}/"):
        with pytest.raises(FirstlightError, match="not public"):
            media.Media(None, ()).read(url)
    assert web.dialled == [web.public]


def test_named_domains_may_be_private_and_are_the_only_ones(web):
    reader = media.Media(None, ["Inside.test"])
    assert reader.read("http://inside.test:8080/") == PNG
    with pytest.raises(FirstlightError, match="--allowed-media-domains"):
        reader.read("http://inside.test/to/http://public.test/")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("slow", "is slow"),
        ("endless", "at most 32"),
        ("loop", "redirects"),
        ("absent", "status 404"),
        ("to/file:///etc/hostname", "http: or https:"),
    ],
)
def test_limits_on_a_fetch(web, monkeypatch, path, words):
    monkeypatch.setattr(media, "FETCH_SECONDS", 0.3 if path == "slow" else 30)
    with pytest.raises(FirstlightError, match=words):
        media.Media(None, ()).read(f"http://public.test/{path}")
