"""Fetches a file that a script asks for: only with its hash, and never over unencrypted HTTP."""

import hashlib
import ssl
import warnings
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, HTTPSHandler, Request, build_opener

from refold.errors import Error
from refold.mx.compat.exceptions import FailedCheck, Misuse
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
    """Fetches `url` to a file or into a folder, and returns the file's name.

    A file that is there already is kept, unless it has another hash than `sha1_hash`. Fetching
    needs that hash and an https: or file: address, and replaces the file atomically.
    """
    target = Path(path or ".").expanduser()
    if target.is_dir():
        if not (name := url.rpartition("/")[2]):
            raise FailedCheck(f"{url} ends in no file name; give one as path")
        target /= name
    if retries < 0:
        raise FailedCheck(f"retries cannot be {retries}")
    if not overwrite and target.exists() and (not sha1_hash or check_sha1(target, sha1_hash)):
        return str(target)
    if not sha1_hash:
        raise Error(
            f"{url} is not downloaded without a hash: pass the file's SHA-1 hash as sha1_hash, or "
            f"put the file at {target} yourself"
        )
    if urlsplit(url).scheme not in ("https", "file"):
        raise Error(
            f"{url} is not downloaded, since it is no https: address: give one, or put the file "
            f"at {target} yourself"
        )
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


class _SecureRedirects(HTTPRedirectHandler):
    def redirect_request(self, req: Request, fp: Any, *answer: Any) -> Request | None:
        if urlsplit(new_url := answer[-1]).scheme != "https":
            fp.close()
            raise ValueError(f"it redirects to {new_url}, which is no https: address")
        return super().redirect_request(req, fp, *answer)


def _fetch(url: str, target: Path, sha1_hash: str, security: ssl.SSLContext) -> None:
    opener = build_opener(HTTPSHandler(context=security), _SecureRedirects)
    with writing(target) as file:
        try:
            with opener.open(url, timeout=_PATIENCE) as answer:
                digest = hashlib.sha1()
                while piece := answer.read(2**20):
                    digest.update(piece)
                    file.write(piece)
                if getattr(answer, "length", None):
                    raise Error(f"cannot download {url}: it broke off {answer.length} bytes early")
        except (OSError, HTTPException, ValueError) as error:
            raise Error(f"cannot download {url}: {error}") from None
        if digest.hexdigest() != sha1_hash:
            raise Misuse(f"{url} has the SHA-1 hash {digest.hexdigest()}, not {sha1_hash}")
