"""Makes obstore's clients, from the environment or from a client of the caller's."""

from __future__ import annotations

import importlib
import importlib.util
import math
import os
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from obstore.store import AzureStore, GCSStore, S3Store

from shardfmt.errors import CheckpointError, UsageError
from shardfmt.storage.cloud_bucket import FIRST_PAUSE, LONGEST_PAUSE, Bucket
from shardfmt.storage.cloud_faults import explain, secrets_in

if TYPE_CHECKING:
    from obstore.store import RetryConfig

_RETRY_SECONDS = 120.0  # outlasts a burst of throttling, a server's restart, or one request that stalls
_REQUEST_TIMEOUT = "60s"  # obstore's 30 is tight for several parts that share a slow link
_CREDENTIALS_TTL = timedelta(minutes=9)  # boto3 hands out temporary credentials with as few as ten left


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


def adopt(given: Any) -> tuple[Bucket, str]:
    """The bucket of a ready client, and the client's folder in it."""
    for scheme, service in _SERVICES.items():
        if isinstance(service.client, type) and isinstance(given, service.client):
            options = _options_of(given)
            folder = options.pop("prefix") or ""
            return _rebuild(scheme, options), folder
    raise UsageError(
        f"obstore's {type(given).__name__} cannot hold checkpoints; "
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
    text = os.environ.get("SHARDFMT_RETRY_SECONDS", "").strip()
    try:
        seconds = float(text or _RETRY_SECONDS)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= timedelta(days=1).total_seconds():
        raise UsageError(f"SHARDFMT_RETRY_SECONDS is {text!r}; set it to a number from 0 to 86400")
    return seconds


def _patient(seconds: float) -> RetryConfig:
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
    if service.client is S3Store and _uses_profile():
        options["credential_provider"], profile_endpoint = _profile()
        if "AWS_REGION" in os.environ:  # boto3 does not read it, and its region would win
            config["region"] = os.environ["AWS_REGION"]
        if profile_endpoint and not endpoint:
            endpoint = config["endpoint"] = profile_endpoint
    if endpoint and not endpoint.lower().startswith(("http://", "https://")):
        raise UsageError(
            f"the endpoint in {' or '.join(service.endpoint_variables)} must begin with http:// or https://"
        )
    defaults = {
        "timeout": _REQUEST_TIMEOUT,
        "allow_http": str(endpoint.lower().startswith("http://")).lower(),
    }
    config.update(item for item in defaults.items() if service.variables + item[0].upper() not in os.environ)
    return options


def _uses_profile() -> bool:
    if os.environ.get("AWS_ACCESS_KEY_ID"):
        return False
    has_boto3 = importlib.util.find_spec("boto3") is not None
    if os.environ.get("AWS_PROFILE"):
        if not has_boto3:  # going on would act as someone else, such as the machine's role
            raise UsageError("AWS_PROFILE is set, and profiles need boto3: pip install boto3")
        return True
    files = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
    paths = (os.path.expanduser(os.environ.get(name, default)) for name, default in files.items())
    return has_boto3 and "AWS_SKIP_SIGNATURE" not in os.environ and any(map(os.path.isfile, paths))


def _profile() -> tuple[object, str | None]:
    """The credentials of the current profile, and its endpoint unless that is Amazon's own."""
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = importlib.import_module("boto3").Session()
    provider = Boto3CredentialProvider(session, ttl=_CREDENTIALS_TTL)
    endpoint: str = session.client("s3").meta.endpoint_url
    usual = (
        endpoint == "https://s3.amazonaws.com"
        or endpoint == f"https://s3.{session.region_name}.amazonaws.com"
    )
    return provider, None if usual else endpoint
