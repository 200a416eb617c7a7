"""What an error of obstore means, and how to report it without its secrets.

obstore gives the HTTP status and the server's answer only as text. So the `cloud` extra allows only the
releases of it whose texts the tests have seen.
"""

import os
import re
from collections.abc import Iterable

_SECRET_NAME = re.compile(r"KEY|SECRET|TOKEN|PASSWORD|SAS", re.IGNORECASE)
_SHORTEST_SECRET = 6  # anything shorter is a switch, and blanking it would garble the message
_LONGEST_REASON = 400

_PASSING_STATUS = {408, 429, 500, 502, 503, 504}
_PASSING = re.compile(r"HTTP error|InternalError|SlowDown|<Code>RequestTimeout<")
_LASTING = re.compile(r"builder error|InvalidCertificate")
_CERTIFICATE = re.compile(r"InvalidCertificate\(\s*(\w+)")
_PART_REQUEST = re.compile(r"[?&](partNumber=\d|comp=block&)")
_NO_BUCKET = re.compile(r"<Code>(NoSuchBucket|ContainerNotFound)<")
_METADATA_SERVICE = re.compile(r"//(169\.254\.169\.254|metadata\.google\.internal)/")

_CREDENTIALS = "check the credentials and what they may do"
_ADVICE = {
    401: _CREDENTIALS,
    403: _CREDENTIALS,
    404: "check the bucket's name and the endpoint",
    501: "if this S3 server has no conditional writes, set AWS_CONDITIONAL_PUT=disabled",
}


def status(error: Exception) -> int | None:
    """The HTTP status of the server's answer, if there was one."""
    found = re.search(r"status code: (\d{3})", str(error))
    return int(found[1]) if found else None


def is_passing(error: Exception) -> bool:
    """Whether the same request may succeed later."""
    text = str(error)
    return status(error) in _PASSING_STATUS or bool(_PASSING.search(text) and not _LASTING.search(text))


def is_about_a_part(error: Exception) -> bool:
    """Whether the request that failed was for one part of an upload, which then was never completed."""
    return bool(_PART_REQUEST.search(str(error)))


def is_absent(error: Exception) -> bool:
    """Whether the server says that an object is not there. A bodiless answer may yet mean its bucket."""
    return isinstance(error, FileNotFoundError) and not _NO_BUCKET.search(str(error))


def lacks_credentials(error: Exception) -> bool:
    """Whether obstore, given no credentials, asked the cloud's metadata service and found none there."""
    return bool(_METADATA_SERVICE.search(str(error))) and status(error) not in _PASSING_STATUS


def secrets_in(settings: Iterable[tuple[str, object]]) -> list[str]:
    """The values of those settings whose names suggest a secret."""
    values = (str(value) for name, value in settings if _SECRET_NAME.search(name))
    return [value for value in values if len(value) >= _SHORTEST_SECRET]


def explain(error: Exception, secrets: Iterable[str] = ()) -> str:
    """The reason and what to do. Of the server's answer, which can echo the request, only the code stays."""
    text = str(error).partition("\n\nDebug source:")[0]
    answer = re.search(r"status code: (\d{3}[^:]*)|returned (error response)", text)
    if answer:
        code = re.search(r"<Code>(\w{1,80})</Code>", text)
        text = f"the server answered {answer[1] or 'with an error'}"
        if code:
            text += f" ({code[1]})"
    text = re.sub(r"(?<=://)[^/\s]*@|\?\S*", "", text)  # passwords and signatures in URLs
    cloud = (item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "AZURE_")))
    for secret in sorted([*secrets, *secrets_in(cloud)], key=len, reverse=True):
        text = text.replace(secret, "***")
    return "; ".join(filter(None, [" ".join(text.split())[:_LONGEST_REASON], _advice(error)]))


def _advice(error: Exception) -> str | None:
    if lacks_credentials(error):
        return "no credentials were found, so set them in the environment"
    if certificate := _CERTIFICATE.search(str(error)):
        return (
            f"the server's TLS certificate is not trusted ({certificate[1]}); if it is from a private "
            "authority, name that one's PEM file in AWS_CA_BUNDLE, or for another cloud in SSL_CERT_FILE"
        )
    if "incorrectly configured region" in str(error):
        return "set AWS_REGION to the bucket's region"
    return _ADVICE.get(status(error) or 0)
