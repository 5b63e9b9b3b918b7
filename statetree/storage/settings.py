"""How to reach a bucket. It all comes from the environment, and never from a checkpoint."""

import configparser
import os
import re
from contextlib import suppress
from dataclasses import dataclass

_STALL = "60"  # seconds after which a silent connection is dropped, and its request made again
# tensorstore's delays hardly vary and know no deadline, so `drivers.wait` does the later retries.
_ONE_RETRY = {"max_retries": 1, "initial_delay": "50ms", "max_delay": "1s"}


@dataclass(frozen=True)
class Bucket:
    """The settings that tensorstore and obstore are both given."""

    scheme: str
    name: str
    endpoint: str | None = None
    is_virtual: bool = False  # whether the endpoint's host has the bucket's name in it
    region: str | None = None
    ca_bundle: str | None = None
    attempts: int | None = None  # for one request; None leaves it to the timeout


def find_bucket(scheme: str, name: str) -> Bucket:
    ca_bundle = os.environ.get("TENSORSTORE_CA_BUNDLE")
    if scheme == "gs":
        return Bucket(scheme, name, os.environ.get("TENSORSTORE_GCS_HTTP_URL"), ca_bundle=ca_bundle)
    profile = aws_profile()

    def setting(name: str, *variables: str) -> str:
        return next(filter(None, map(os.environ.get, variables)), profile.get(name, ""))

    endpoint = setting("endpoint_url", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL").rstrip("/")
    style = setting("s3.addressing_style", "AWS_S3_ADDRESSING_STYLE")
    if is_virtual := bool(endpoint) and style == "virtual":
        endpoint = endpoint.replace("://", f"://{name}.", 1)
    region = setting("region", "AWS_REGION", "AWS_DEFAULT_REGION") or (endpoint and "us-east-1")
    ca_bundle = os.path.expanduser(ca_bundle or setting("ca_bundle", "AWS_CA_BUNDLE"))
    if ca_bundle and not os.path.isfile(ca_bundle):
        raise OSError(
            f"The CA bundle {ca_bundle}, which AWS_CA_BUNDLE or a profile names, is absent."
        )
    attempts = setting("max_attempts", "AWS_MAX_ATTEMPTS")
    limit = int(attempts) if attempts.isdecimal() else None
    return Bucket(
        scheme, name, endpoint or None, is_virtual, region or None, ca_bundle or None, limit
    )


def driver(bucket: Bucket) -> tuple[dict[str, object], dict[str, object]]:
    """Return tensorstore's spec and context, and set the variables for which it has no option."""
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", _STALL)
    if bucket.ca_bundle:
        os.environ.setdefault("TENSORSTORE_CA_BUNDLE", bucket.ca_bundle)
    if bucket.scheme == "gs":
        return {"driver": "gcs", "bucket": bucket.name}, {"gcs_request_retries": _ONE_RETRY}
    given = {
        "bucket": None if bucket.is_virtual else bucket.name,
        "endpoint": bucket.endpoint,
        "aws_region": bucket.region,
    }
    spec: dict[str, object] = {"driver": "s3", "use_conditional_write": True}
    context: dict[str, object] = {"s3_request_retries": _ONE_RETRY}
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        # The default chain would pick these too, after logging errors about absent files.
        context["aws_credentials"] = {"type": "environment"}
    return spec | {name: value for name, value in given.items() if value}, context


def aws_profile() -> dict[str, str]:
    """Read the chosen profile from AWS's two files. A nested setting is named like "s3.x"."""
    name = os.environ.get("AWS_PROFILE") or "default"
    config = _section("AWS_CONFIG_FILE", "~/.aws/config", f"profile {name}", name)
    nested = re.findall(r"(\w+)\s*=\s*(\S+)", config.get("s3", ""))
    config |= {f"s3.{key}": value for key, value in nested}
    return config | _section("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", name)


def _section(variable: str, default: str, *names: str) -> dict[str, str]:
    file = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error, UnicodeError):
        file.read(os.path.expanduser(os.environ.get(variable) or default))
    return next((dict(file[name]) for name in names if name in file), {})
