"""A stand-in for Google Cloud Storage on loopback: the calls that we use.

Those are four of its JSON API, for tensorstore, and three of its XML API, for obstore.

It answers as those two expect and is no real server, so it shows only that our side holds
together. A fixed token keeps them from looking for credentials.
"""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

PAGE = 5
_DATE = "<LastModified>2026-01-01T00:00:00Z</LastModified>"


class Bucket(ThreadingHTTPServer):
    """`objects` has each name's generation and bytes. `fault(method, name)` may give a status."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.fault = {}, lambda method, name: None
        self.generations, self.lock = count(1), threading.Lock()

    def answer(self, method, name, query, span, body):
        generation, data = self.objects.get(name, (0, None))
        if status := self.fault(method, name):
            return status, {}, b'{"error": {}}'
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, {}, b""
        if method == "POST":
            self.objects[name] = next(self.generations), body
            return 200, {}, json.dumps(self._facts(name)).encode()
        if not name:
            return 200, {}, json.dumps(self._page(query)).encode()
        if data is None:
            return 404, {}, b""
        if method == "DELETE":
            del self.objects[name]
            return 204, {}, b""
        if query.get("alt") != "media":
            return 200, {}, json.dumps(self._facts(name)).encode()
        headers = {"x-goog-generation": generation}
        if not span:
            return 200, headers, data
        start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", span).groups())
        if not (part := data[start : last + 1]):
            return 416, {}, b""
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return 206, headers, part

    def answer_xml(self, method, name, query, source):
        if status := self.fault(method, name):
            return status, {}, b""
        if not name:
            return 200, {}, self._level(query).encode()
        generation, data = self.objects.get(source or name, (0, None))
        if data is None:
            return 404, {}, b""
        if source:
            self.objects[name] = next(self.generations), data
            return 200, {}, b""
        return 200, {"ETag": generation, "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}, data

    def _level(self, query):
        prefix, start = query.get("prefix", ""), int(query.get("continuation-token", 0))
        below = (name.removeprefix(prefix) for name in self.objects if name.startswith(prefix))
        names = sorted({prefix + "".join(name.partition("/")[:2]) for name in below})
        page = [
            f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>"
            if name.endswith("/")
            else f"<Contents><Key>{escape(name)}</Key><Size>0</Size>{_DATE}</Contents>"
            for name in names[start : start + PAGE]
        ]
        if names[start + PAGE :]:
            page.append(f"<NextContinuationToken>{start + PAGE}</NextContinuationToken>")
        return f"<ListBucketResult>{''.join(sorted(page))}</ListBucketResult>"

    def _facts(self, name):
        generation, data = self.objects[name]
        return {"name": name, "generation": str(generation), "size": str(len(data))}

    def _page(self, query):
        start = bytes.fromhex(query.get("pageToken", "")).decode() or query.get("startOffset", "")
        stop = query.get("endOffset")
        names = sorted(name for name in self.objects if start <= name and (not stop or name < stop))
        more = {"nextPageToken": names[PAGE].encode().hex()} if len(names) > PAGE else {}
        return {"items": [self._facts(name) for name in names[:PAGE]], **more}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        name = query.get("name") or unquote(url.path.partition("/o/")[2])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            if "/storage/v1/" in url.path:
                answer = self.server.answer(self.command, name, query, self.headers["Range"], body)
            else:
                source = unquote(self.headers.get("x-goog-copy-source", "")).partition("/")[2]
                name = unquote(url.path[1:].partition("/")[2])
                answer = self.server.answer_xml(self.command, name, query, source)
        status, headers, data = answer
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def gcs(monkeypatch):
    """An empty bucket that answers for every gs:// URL."""
    with Bucket() as bucket:
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("TENSORSTORE_GCS_HTTP_URL", f"http://127.0.0.1:{bucket.server_port}")
        monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "test")
        yield bucket
        bucket.shutdown()
