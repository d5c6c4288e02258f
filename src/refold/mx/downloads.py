"""Fetching a file that a script asks for. Refold itself fetches nothing."""

import hashlib
import ssl
import warnings
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from refold.errors import Error
from refold.mx.exceptions import FailedCheck, Misuse
from refold.mx.formats.files import FileName, writing

_PATIENCE = 60  # seconds without an answer


def check_sha1(filename: FileName, sha1_hash: str) -> bool:
    with Path(filename).open("rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest() == sha1_hash


def replace_file(src: FileName, dst: FileName) -> None:
    Path(src).replace(dst)


def download(
    url: str,
    path: FileName | None = None,
    overwrite: bool = False,
    sha1_hash: str | None = None,
    retries: int = 5,
    verify_ssl: bool = True,
) -> str:
    """To a file or into a folder, unless it is there already with the right hash. Returns the
    file's name. The file is replaced whole or not at all."""
    target = Path(path or ".").expanduser()
    if target.is_dir():
        if not (name := url.rpartition("/")[2]):
            raise FailedCheck(f"{url} ends in no file name; give one as path")
        target /= name
    if retries < 0:
        raise FailedCheck(f"retries cannot be {retries}")
    if not overwrite and target.exists() and (not sha1_hash or check_sha1(target, sha1_hash)):
        return str(target)
    security = ssl.create_default_context()
    if not verify_ssl:
        warnings.warn(f"the certificate of {url} will not be checked", stacklevel=2)
        security.check_hostname, security.verify_mode = False, ssl.CERT_NONE
    target.parent.mkdir(parents=True, exist_ok=True)
    for left in reversed(range(max(retries, 1))):
        try:
            _fetch(url, target, sha1_hash, security)
            break
        except Error:
            if not left:
                raise
    return str(target)


def _fetch(url: str, target: Path, sha1_hash: str | None, security: ssl.SSLContext) -> None:
    with writing(target) as file:
        try:
            with urlopen(url, timeout=_PATIENCE, context=security) as answer:
                digest = hashlib.sha1()
                while piece := answer.read(2**20):
                    digest.update(piece)
                    file.write(piece)
                if getattr(answer, "length", None):
                    raise Error(f"cannot download {url}: it broke off {answer.length} bytes early")
        except (OSError, HTTPException, ValueError) as error:
            raise Error(f"cannot download {url}: {error}") from None
        if sha1_hash and digest.hexdigest() != sha1_hash:
            raise Misuse(f"{url} has the SHA-1 hash {digest.hexdigest()}, not {sha1_hash}")
