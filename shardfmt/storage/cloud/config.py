"""Makes obstore's clients, from the environment or from a client of the caller's."""

from __future__ import annotations

import codecs
import importlib
import importlib.util
import math
import os
import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from obstore.store import AzureStore, GCSStore, S3Store

from shardfmt.errors import CheckpointError, UsageError
from shardfmt.storage.cloud.bucket import FIRST_PAUSE, LONGEST_PAUSE, Bucket
from shardfmt.storage.cloud.faults import explain, secrets_in

if TYPE_CHECKING:
    from obstore.store import RetryConfig

_RETRY_SECONDS = 120.0  # outlasts a burst of throttling, a server's restart, or one request that stalls
_REQUEST_TIMEOUT = "60s"  # obstore's 30 is tight for several parts that share a slow link
_CREDENTIALS_TTL = timedelta(minutes=9)  # boto3 hands out temporary credentials with as few as ten left
_SIGNATURE_SECONDS = 240.0  # obstore's retries reuse a signature, and it advises under five minutes of them
_KEPT_BUCKETS = 16
_RELEVANT_VARIABLE = re.compile(r"AWS_|GOOGLE_|AZURE_|SHARDFMT_RETRY|SSL_CERT_|HOME$|(?i:\w+_PROXY$)")
_HTTP_SETTINGS = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "default_content_type",
    "http1_only",
    "http2_keep_alive_interval",
    "http2_keep_alive_timeout",
    "http2_keep_alive_while_idle",
    "http2_only",
    "pool_idle_timeout",
    "pool_max_idle_per_host",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "randomize_addresses",
    "read_timeout",
    "timeout",
    "user_agent",
)


class _Service(NamedTuple):
    client: Callable[..., Any]
    variables: str
    """How the names of its environment variables begin."""
    bucket_setting: str
    endpoint_variables: tuple[str, ...]


_SERVICES = {
    "s3": _Service(S3Store, "AWS_", "bucket", ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")),
    "gs": _Service(GCSStore, "GOOGLE_", "bucket", ("GOOGLE_BASE_URL",)),
    "az": _Service(AzureStore, "AZURE_", "container_name", ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")),
}


def connect(scheme: str, name: str) -> Bucket:
    """The bucket `name`, as the environment describes it now. This makes no request to it."""
    return _connect(scheme, name, _environment())


def _environment() -> Hashable:
    """All that clients are made from. A file counts with its size and times, since keys get replaced."""
    variables = {name: value for name, value in os.environ.items() if _RELEVANT_VARIABLE.match(name)}
    stamps = []
    for path in [*_profile_files(), *(value for name, value in variables.items() if name != "HOME")]:
        with suppress(OSError):
            status = os.stat(path)
            stamps.append((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return frozenset(variables.items()), frozenset(stamps)


@lru_cache(maxsize=_KEPT_BUCKETS)
def _connect(scheme: str, name: str, environment: Hashable) -> Bucket:
    """Kept for as long as `environment` stays the same, since finding credentials can take seconds."""
    service, patience, root = _SERVICES[scheme], _patience(), f"{scheme}://{name}"
    try:
        options = _options(service)
        client = service.client(name, retry_config={"max_retries": 1}, **options)
        uploader = service.client(name, retry_config=_patient(patience), **options)
        return Bucket(root, client, uploader, patience, (connect, (scheme, name)))
    except CheckpointError:
        raise
    except Exception as error:
        reason = explain(error)
    raise UsageError(f"cannot set up {root} from the {service.variables}* variables: {reason}")


class _Given:
    """A client of the caller's, as the key of a cache. A client never changes."""

    def __init__(self, client: Any) -> None:
        self.client = client

    def __hash__(self) -> int:
        return id(self.client)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Given) and other.client is self.client


def adopt(given: Any) -> tuple[Bucket, str]:
    """The bucket of a ready client, and the client's folder in it."""
    return _adopt(_Given(given), _environment())


@lru_cache(maxsize=_KEPT_BUCKETS)
def _adopt(given: _Given, environment: Hashable) -> tuple[Bucket, str]:
    for scheme, service in _SERVICES.items():
        if isinstance(service.client, type) and isinstance(given.client, service.client):
            options = _options_of(given.client)
            folder = options.pop("prefix") or ""
            return _rebuild(scheme, options), folder
    raise UsageError(
        f"obstore's {type(given.client).__name__} cannot hold checkpoints; "
        "pass an S3Store, a GCSStore, an AzureStore, a path or a memory:// URI"
    )


def _options_of(client: object) -> dict[str, Any]:
    names = ("prefix", "config", "client_options", "retry_config", "credential_provider")
    try:
        return {name: getattr(client, name) for name in names}
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # a class that cannot be imported
            raise
        raise UsageError(
            "obstore cannot report this store's settings; give it those of the HTTP client, "
            "such as allow_http and timeout, in client_options={...}"
        ) from None


def _rebuild(scheme: str, options: dict[str, Any]) -> Bucket:
    """Clients like the caller's, but with no prefix: the prefix may name a file, in the folder above."""
    service, patience = _SERVICES[scheme], _patience()
    client = service.client(**options)
    uploader = service.client(**{**options, "retry_config": options["retry_config"] or _patient(patience)})
    root = f"{scheme}://{options['config'][service.bucket_setting]}"
    secrets = secrets_in(options["config"].items())
    return Bucket(root, client, uploader, patience, (_rebuild, (scheme, options)), secrets)


def _patience() -> float:
    """For how many seconds a request is retried."""
    text = os.environ.get("SHARDFMT_RETRY_SECONDS", "").strip()
    try:
        seconds = float(text or _RETRY_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= timedelta(days=1).total_seconds():
        raise UsageError(f"SHARDFMT_RETRY_SECONDS is {text!r}; set it to a number from 0 to 86400")
    return seconds


def _patient(patience: float) -> RetryConfig:
    """How obstore retries the parts of an upload."""
    seconds = min(patience, _SIGNATURE_SECONDS)
    longest = max(min(LONGEST_PAUSE, seconds / 4), FIRST_PAUSE)
    return {
        "max_retries": math.ceil(seconds / FIRST_PAUSE),
        "retry_timeout": timedelta(seconds=seconds),
        # Each pause is drawn from up to `base` times the last, so with the default of 2 they do not grow.
        "backoff": {
            "init_backoff": timedelta(seconds=FIRST_PAUSE),
            "max_backoff": timedelta(seconds=longest),
            "base": 4,
        },
    }


def _options(service: _Service) -> dict[str, Any]:
    """What obstore does not take from the environment by itself.

    These go in `config`, since `client_options` would displace those that it does take.
    """
    config: dict[str, str] = {}
    options: dict[str, Any] = {"config": config}
    endpoint = next(filter(None, map(os.environ.get, service.endpoint_variables)), "")
    ca_bundle = os.environ.get("AWS_CA_BUNDLE") if service.client is S3Store else None
    if service.client is S3Store and _uses_profile():
        profile = _profile()
        options["credential_provider"] = profile.credentials
        ca_bundle = ca_bundle or profile.ca_bundle
        if "AWS_REGION" in os.environ:  # boto3 does not read it, and its region would win
            config["region"] = os.environ["AWS_REGION"]
        if profile.endpoint and not endpoint:
            endpoint = config["endpoint"] = profile.endpoint
    if endpoint and not endpoint.lower().startswith(("http://", "https://")):
        raise UsageError(
            f"the endpoint in {' or '.join(service.endpoint_variables)} must begin with http:// or https://"
        )
    defaults = {
        "timeout": _REQUEST_TIMEOUT,
        "allow_http": str(endpoint.lower().startswith("http://")).lower(),
    }
    given = {key: os.environ.get(service.variables + key.upper()) for key in _HTTP_SETTINGS}
    if ca_bundle:  # only `client_options` can hold it, so there the other settings must be repeated
        settings = {key: value for key, value in given.items() if value is not None}
        options["client_options"] = {**defaults, **settings, "root_certificate": _certificates(ca_bundle)}
    else:
        config.update({key: value for key, value in defaults.items() if given[key] is None})
    return options


def _certificates(path: str) -> bytes:
    advice = "AWS_CA_BUNDLE, or a profile's ca_bundle, must name a file of PEM certificates"
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; {advice}") from None
    if b"-----BEGIN CERTIFICATE-----" not in content:
        raise UsageError(f"{path} holds no certificate; {advice}")
    return content


def _profile_files() -> list[str]:
    files = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
    return [os.path.expanduser(os.environ.get(name, default)) for name, default in files.items()]


def _uses_profile() -> bool:
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        return False
    has_boto3 = importlib.util.find_spec("boto3") is not None
    if os.environ.get("AWS_PROFILE"):
        if not has_boto3:  # going on would act as someone else, such as the machine's role
            raise UsageError("AWS_PROFILE is set, and profiles need boto3: pip install boto3")
        return True
    return has_boto3 and "AWS_SKIP_SIGNATURE" not in os.environ and any(map(os.path.isfile, _profile_files()))


class _Profile(NamedTuple):
    credentials: object
    endpoint: str | None
    """None for Amazon's own."""
    ca_bundle: str | None


def _profile() -> _Profile:
    """The current profile of `~/.aws`, as boto3 reads it."""
    from obstore.auth.boto3 import Boto3CredentialProvider

    core = importlib.import_module("botocore.session").get_session()
    session = importlib.import_module("boto3").Session(botocore_session=core)
    credentials = Boto3CredentialProvider(session, ttl=_CREDENTIALS_TTL)
    endpoint = session.client("s3").meta.endpoint_url
    if endpoint in ("https://s3.amazonaws.com", f"https://s3.{session.region_name}.amazonaws.com"):
        endpoint = None
    return _Profile(credentials, endpoint, core.get_config_variable("ca_bundle"))
