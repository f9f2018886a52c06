"""The Hugging Face Hub: whole files through its client, and headers by range request."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from firstlight.checkpoint.headers import SINGLE_FILE, Opening, no_weights, read_opening
from firstlight.errors import FirstlightError, Problems, refusal, show, suggestion

_CONNECTIONS = 16
_TIMEOUT_SECONDS = 30
_GATED = "a gated model", "Accept its terms on the Hub, then set HF_TOKEN to your access token."


def not_found(model: str, found: str, fix: str) -> FirstlightError:
    what = f"The model {show(model)} cannot be opened"
    expected = "a model's folder, or its name on the Hugging Face Hub"
    return refusal("model-not-found", what, found=found, expected=expected, fix=fix)


def nearby(path: Path) -> str:
    try:
        return suggestion(str(path), (str(p) for p in path.parent.iterdir() if p.is_dir()))
    except OSError:
        return ""


def _failed(name: str, error: BaseException) -> FirstlightError:
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    fix = nearby(Path(name)) + "Check the spelling, the network and the free disk space."
    return not_found(name, f"no such folder, and the download failed: {cause[:200]}", fix)


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download, utils

    # Progress is shown for weights only. A bar for small files would come before the verdict.
    hide = (
        any(name.endswith("config.json") for name in patterns)
        and not utils.are_progress_bars_disabled()
    )
    try:
        if hide:
            utils.disable_progress_bars()
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError:
        found, fix = _GATED
    except errors.RevisionNotFoundError:
        found, fix = f"no revision {show(revision)}", "Correct --revision."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        found = "no such folder, and no such model on the Hub"
        fix = nearby(Path(name)) + "Check the spelling. A private model needs HF_TOKEN."
    except Exception as error:  # the HTTP library behind the Hub's client varies with its version
        raise _failed(name, error) from None
    finally:
        if hide:
            utils.enable_progress_bars()
    raise not_found(name, found, fix)


def read_openings(name: str, commit: str, files: Sequence[str]) -> dict[str, Opening]:
    """Fetches each file's header, and no byte after it."""
    from concurrent.futures import ThreadPoolExecutor

    from huggingface_hub import constants

    if files and constants.HF_HUB_OFFLINE:
        found = "no weights in the cache, and HF_HUB_OFFLINE is set"
        raise not_found(name, found, "Unset HF_HUB_OFFLINE, or name a folder with the weights.")
    problems, openings = Problems(), {}
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        futures = {file: pool.submit(_RemoteFile(name, commit, file).opening) for file in files}
        for file, future in futures.items():
            with problems.gather():
                openings[file] = future.result()
    Problems(dict.fromkeys(problems)).raise_any()
    return openings


class _RemoteFile:
    def __init__(self, name: str, commit: str, file: str) -> None:
        from huggingface_hub import hf_hub_url, utils

        self._name, self._path = name, Path(name, file)
        self._url = self._hub_url = hf_hub_url(name, file, revision=commit)
        self._headers = utils.build_hf_headers()

    def opening(self) -> Opening:
        import http.client
        import urllib.error

        try:
            return read_opening(self._path, self._first_bytes)
        except FirstlightError:
            raise
        except urllib.error.HTTPError as error:
            if error.code in (401, 403):
                raise not_found(self._name, *_GATED) from None
            if error.code != 404:
                raise _failed(self._name, error) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise _failed(self._name, error) from None
        if self._path.name == SINGLE_FILE:
            raise no_weights(self._name, [])
        raise refusal(
            "missing-file",
            f"{self._path} is not on the Hub",
            found="no such file",
            expected="each file that the index lists",
            fix="Choose another --revision, or another release of the model.",
        )

    def _first_bytes(self, count: int) -> tuple[bytes, int]:
        import urllib.parse
        import urllib.request

        def request(url: str) -> urllib.request.Request:
            # The token is for the Hub, not for the stores that it redirects to.
            at_hub = urllib.parse.urlsplit(url)[:2] == urllib.parse.urlsplit(self._hub_url)[:2]
            headers = {k: v for k, v in self._headers.items() if at_hub or k != "authorization"}
            return urllib.request.Request(url, headers=headers | {"Range": f"bytes=0-{count - 1}"})

        class Redirect(urllib.request.HTTPRedirectHandler):
            def redirect_request(self, *details: Any) -> urllib.request.Request:
                return request(details[-1])

            http_error_308 = urllib.request.HTTPRedirectHandler.http_error_302

        opener = urllib.request.build_opener(Redirect)
        with opener.open(request(self._url), timeout=_TIMEOUT_SECONDS) as reply:
            self._url = reply.url
            # A server that ignores the range starts to send the whole file, and is hung up on.
            size = reply.headers.get("Content-Range") or reply.headers.get("Content-Length", "")
            return reply.read(count), int(size.rpartition("/")[2])
