"""Reaching S3 as others implement it: addresses, certificates, credentials and retries."""

import json
import os
import random
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import statetree as st
from statetree.storage import catalog, drivers
from statetree.storage.folder import locate
from statetree.storage.settings import find_bucket
from tests.s3 import DOMAIN, KEY, SECRET, Proxy, unavailable
from tests.storage.samples import same, whole


@pytest.mark.skipif(sys.platform != "linux", reason="only there is 127.0.0.2 a loopback address")
@pytest.mark.parametrize("where", ["variable", "profile"])
def test_the_bucket_can_be_named_in_the_host(s3, where, tmp_path, monkeypatch, caplog):
    if where == "variable":
        monkeypatch.setenv("AWS_S3_ADDRESSING_STYLE", "virtual")
        s3.client.create_bucket(Bucket="127")
    else:
        (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with Proxy(s3, host="127.0.0.2") as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{DOMAIN}:{proxy.port}")
        # Checked first, so that a fault here cannot send a request anywhere else.
        bucket, endpoint = find_bucket("s3", "127"), f"http://127.0.0.2:{proxy.port}"
        assert bucket.endpoint == catalog.address(bucket)["endpoint"] == endpoint
        if where == "profile":
            return
        with st.Run("s3://127/run", keep=1, incremental=True) as run:
            for step in (1, 2):
                run.save(step, whole(0))
        assert run.steps() == [2] and same(run.restore(whole(1)), whole(0))
    assert not any(request.target.startswith("/127") for request in proxy.requests)
    assert any("x-amz-copy-source" in request.headers for request in proxy.requests)
    assert s3.client.head_object(Bucket="127", Key="run/2/statetree.json")
    assert not caplog.records


def test_a_private_certificate_is_trusted_only_through_the_ca_bundle(s3, s3_url, monkeypatch):
    if not s3.certificate:
        unavailable("openssl could not make a certificate")
    # A process of its own, since tensorstore reads its certificates only once.
    code = f"import statetree as st; st.save({{'a': 1}}, {s3_url!r}); print(st.load({s3_url!r}))"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{s3.tls_port}")
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert "AWS_CA_BUNDLE" in done.stderr.splitlines()[-1] and not s3.keys(s3_url)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(s3.certificate))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("{'a': 1}\n", "")
    monkeypatch.setenv("AWS_CA_BUNDLE", f"{s3.certificate}.typo")
    with pytest.raises(OSError, match="typo.*AWS_CA_BUNDLE"):
        st.open(s3_url)


class Metadata(BaseHTTPRequestHandler):
    """A stand-in for a machine's metadata service, and for AWS's answer about a bucket's region."""

    def do_GET(self):
        self.server.asked.append(self.path)
        role = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": ""}
        role["Expiration"] = "2999-01-01T00:00:00Z"
        body = json.dumps(role).encode() if self.path.endswith("/role") else b"role"
        self.send_response(403 if self.command == "HEAD" else 200)
        self.send_header("x-amz-bucket-region", "eu-north-1")
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def metadata(monkeypatch, tmp_path):
    """It stands wherever obstore could look for one, and there are no AWS files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name in ("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
            monkeypatch.setenv(name, server.url)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, server.url.removeprefix("http://"))
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            monkeypatch.setenv(name, str(tmp_path / name))
        yield server
        server.shutdown()


def test_obstore_asks_a_metadata_service_only_as_a_last_resort_and_if_it_may(
    metadata, proxy, gcs, monkeypatch
):
    def signature():
        proxy.requests.clear()
        try:
            catalog.level(find_bucket("s3", "bucket"), "absent/")
        except catalog.Declined as reason:
            assert "403" in str(reason)
        return proxy.requests[0].headers.get("authorization", "")

    catalog.level(find_bucket("gs", "bucket"), "")
    assert f"={KEY}/" in signature()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert not signature()
    with open(file := os.environ["AWS_SHARED_CREDENTIALS_FILE"], "w") as out:
        out.write("[default]\naws_access_key_id = file\naws_secret_access_key = file\n")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    assert "=file/" in signature()
    assert metadata.asked == []
    os.unlink(file)
    assert f"={KEY}/" in signature() and metadata.asked[-1].endswith("/role")


def test_without_an_endpoint_or_a_region_the_address_is_that_of_aws(metadata, monkeypatch):
    monkeypatch.setattr(catalog, "_REGION_OF", metadata.url + "/{}")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_REGION")
    found = [catalog.address(find_bucket("s3", name))["endpoint"] for name in ("mine", "a.b")]
    assert found == [
        "https://mine.s3.eu-north-1.amazonaws.com",
        "https://s3.eu-north-1.amazonaws.com",
    ]


def test_an_outage_is_retried_after_random_delays_for_as_long_as_the_timeout_allows(
    s3_url, proxy, monkeypatch
):
    class Clock:
        """Only the pauses between attempts move it."""

        now, pauses = 0.0, []

        def monotonic(self):
            return self.now

        def pause(self, seconds):
            self.now += seconds
            self.pauses.append(seconds)

    monkeypatch.setattr(drivers, "time", clock := Clock())
    monkeypatch.setattr(drivers, "pause", clock.pause)
    tree, state = {"w": np.arange(3)}, random.getstate()
    proxy.fault = lambda r: 503 if r.target.endswith("/w/c/0") and clock.now < 100 else None
    with pytest.raises(OSError, match="w/c/0.*503.*tried .* in 54.0 s"):
        st.save(tree, s3_url, layout="directory", timeout=60)
    first, clock.pauses[:], clock.now = clock.pauses[:5], [], 0
    st.save(tree, s3_url, layout="directory", timeout=200)
    assert clock.now >= 100 and same(st.load(s3_url), tree)
    assert set(first).isdisjoint(clock.pauses) and random.getstate() == state


def test_a_long_retry_ends_once_another_request_has_failed_for_good(s3_url, proxy):
    def fault(request):
        return {"a": 503, "b": 403}.get(request.target.split("/arrays/")[-1].partition("/")[0])

    proxy.fault = fault
    with pytest.raises(PermissionError, match="arrays/b"):
        st.save({"a": np.ones(3), "b": np.ones(3)}, s3_url, layout="directory", timeout=3600)
    assert not locate(s3_url).keys("arrays")
