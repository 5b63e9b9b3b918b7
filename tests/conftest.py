import atexit
import os
import socket

# A port of our own on which nothing listens: the endpoint of every test that starts no server.
_nowhere = socket.socket()
_nowhere.bind(("127.0.0.1", 0))
atexit.register(_nowhere.close)
_NOWHERE = f"http://127.0.0.1:{_nowhere.getsockname()[1]}"

# No client may look for cloud credentials on the network, whatever a test does. Each has its own
# names for the metadata services, and obstore has no switch that turns them off.
for name in [n for n in os.environ if n.startswith(("AWS_", "GOOGLE_"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_EC2_METADATA_SERVICE_ENDPOINT=_NOWHERE,
    AWS_METADATA_ENDPOINT=_NOWHERE,
    GCE_METADATA_HOST=_NOWHERE.removeprefix("http://"),
    GCE_METADATA_ROOT=_NOWHERE.removeprefix("http://"),
    GCE_METADATA_IP=_NOWHERE.removeprefix("http://"),
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_REGION="us-east-1",
    AWS_ENDPOINT_URL=_NOWHERE,
    TENSORSTORE_GCS_HTTP_URL=_NOWHERE,
    GOOGLE_AUTH_TOKEN_FOR_TESTING="test",
    GLOO_SOCKET_IFNAME="lo" if os.path.exists("/sys/class/net/lo") else "lo0",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
    TORCHDYNAMO_DISABLE="1",
)

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from tests.gcs import gcs  # noqa: E402, F401
from tests.s3 import proxy, s3, s3_url  # noqa: E402, F401

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def path(tmp_path):
    """Where a test's checkpoint goes. It does not exist yet."""
    return tmp_path / "ckpt"
