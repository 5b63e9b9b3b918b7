"""The three requests that tensorstore lacks, through obstore: one level's names, a size, a copy.

Each only saves time. So it is tried briefly, and if it fails for any reason, the caller takes the
long way through tensorstore, which has the patient retries and the errors that users see.
"""

import os
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..arrays.jobs import call_timeout
from .drivers import check_process
from .settings import Bucket, aws_profile

if TYPE_CHECKING:
    from obstore.store import GCSStore, S3Store

T = TypeVar("T")

_LONGEST = 30.0  # seconds for one request, which Ctrl-C cannot cut short
_RETRIES = 3
_REST = 20  # a client that has never worked takes at most one part in so many of the time
_REGION_OF = "https://s3.us-east-1.amazonaws.com/{}"

_KEYS = {
    "access_key_id": "AWS_ACCESS_KEY_ID",
    "secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "session_token": "AWS_SESSION_TOKEN",
}
_DERIVED = {"role_arn", "credential_process", "sso_session", "sso_start_url"}
# With one of these sets of variables, obstore finds a role without the metadata service.
_ROLES = (
    {"AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"},
    {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"},
    {"AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"},
)

_has_worked: set[Bucket] = set()
_resting: dict[Bucket, tuple[float, str]] = {}  # until when, and why


class Declined(OSError):
    """The request failed, or was not made."""


class Level(NamedTuple):
    files: list[str]
    folders: list[str]


def level(bucket: Bucket, prefix: str) -> Level:
    """List what lies directly under `prefix`, which is empty or ends in a slash."""
    found = request(
        bucket, lambda store: store.list_with_delimiter(prefix or None), f"list {prefix}"
    )
    # Some tools mark a folder by an object of its name, which obstore gives without the slash.
    files = [each["path"] for each in found["objects"] if each["path"] + "/" != prefix]
    both = files, found["common_prefixes"]
    if not all(path.startswith(prefix) for paths in both for path in paths):
        raise Declined("obstore has changed the keys' names")
    return Level(*([path.removeprefix(prefix) for path in paths] for paths in both))


def size(bucket: Bucket, key: str) -> int:
    return request(bucket, lambda store: store.head(key), f"read {key}")["size"]


def copy(bucket: Bucket, source: str, key: str) -> None:
    request(bucket, lambda store: store.copy(source, key), f"write {key}")


def request(bucket: Bucket, make: Callable[["S3Store | GCSStore"], T], action: str) -> T:
    check_process()
    began = time.monotonic()
    until, why = _resting.get(bucket, (began, ""))
    if began < until and bucket not in _has_worked:
        raise Declined(why)
    try:
        timeout = min(call_timeout() or _LONGEST, _LONGEST)
        result = make(_store(bucket, tuple(credentials(bucket).items()), timeout))
    except FileNotFoundError:
        _has_worked.add(bucket)
        raise Declined(f"obstore could not {action}: the file or the bucket is missing") from None
    except Exception as error:  # obstore raises its own classes, and several of Python's
        why = f"obstore could not {action}: " + str(error).partition("\n")[0]
        _resting[bucket] = began + _REST * (time.monotonic() - began), why
        raise Declined(why) from None
    _has_worked.add(bucket)
    return result


def credentials(bucket: Bucket) -> dict[str, Any]:
    """Return the options that make obstore find the credentials that tensorstore finds."""
    environ = {name: value for name, value in os.environ.items() if value}
    if bucket.scheme == "gs":
        token = environ.get("GOOGLE_AUTH_TOKEN_FOR_TESTING")
        return {"bearer_token": token} if token else {}
    if "AWS_ACCESS_KEY_ID" in environ:
        return {option: environ[name] for option, name in _KEYS.items() if name in environ}
    profile = aws_profile()
    if _DERIVED & profile.keys():
        return {"credential_provider": _from_botocore(tuple(profile.items()))}
    if "aws_access_key_id" in profile:
        return {option: profile[f"aws_{option}"] for option in _KEYS if f"aws_{option}" in profile}
    if any(role <= environ.keys() for role in _ROLES):
        return {}
    if environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":  # obstore ignores this
        return {"skip_signature": True}
    service = environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")
    return {"metadata_endpoint": service.rstrip("/")} if service else {}


@cache
def _from_botocore(profile: object) -> object:
    """obstore reads no profiles. boto3 is not required: without it, requests go the long way."""
    from obstore.auth.boto3 import Boto3CredentialProvider

    return Boto3CredentialProvider(ttl=timedelta(minutes=10))


@lru_cache(maxsize=16)
def _store(
    bucket: Bucket, secrets: tuple[tuple[str, Any], ...], timeout: float
) -> "S3Store | GCSStore":
    from obstore.store import GCSStore, S3Store

    limit = timedelta(seconds=timeout)
    client: dict[str, object] = {"allow_http": True, "timeout": limit}
    if bucket.ca_bundle:
        client["root_certificate"] = Path(bucket.ca_bundle).read_bytes()
    backoff = {"init_backoff": timedelta(seconds=0.05), "max_backoff": limit / 8, "base": 3}
    retries = min(_RETRIES, max(1, (bucket.attempts or _RETRIES + 1) - 1))
    retry = {"max_retries": retries, "retry_timeout": limit / 2, "backoff": backoff}
    options: dict[str, Any] = dict(secrets, client_options=client, retry_config=retry)
    if bucket.scheme == "gs":
        options |= {"base_url": bucket.endpoint} if bucket.endpoint else {}
        return GCSStore(bucket.name, **options)
    return S3Store(bucket.name, **options, **address(bucket))


def address(bucket: Bucket) -> dict[str, Any]:
    """All of it is spelled out, because obstore would fill the gaps from variables of its own."""
    region = bucket.region or _ask_region(bucket.name)
    endpoint, is_virtual = bucket.endpoint, bucket.is_virtual
    if not endpoint:
        is_virtual = "." not in bucket.name
        endpoint = f"https://{f'{bucket.name}.' * is_virtual}s3.{region}.amazonaws.com"
    return {
        "endpoint": endpoint,
        "aws_endpoint_url_s3": endpoint,
        "region": region,
        "virtual_hosted_style_request": is_virtual,
    }


@cache
def _ask_region(name: str) -> str:
    """AWS names a bucket's region in every answer about it, even in a refusal."""
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    try:
        answer = urlopen(Request(_REGION_OF.format(name), method="HEAD"), timeout=10)
    except HTTPError as refusal:
        answer = refusal
    with answer:
        if region := answer.headers.get("x-amz-bucket-region"):
            return str(region)
    raise Declined(f"AWS does not name the region of {name}")
