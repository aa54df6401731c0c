"""Models on the Hugging Face Hub. common/output/hub_cache.cc makes the requests.

A request has `name`, `revision` and `cache`. With `files`, those are downloaded. Without, the answer is the revision's
commit and the files that tlcoord needs, of which only config.json and the index of the weights are downloaded.
"""

import json
import os
import socket
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TextIO

import huggingface_hub as hub
from huggingface_hub import errors
from tqdm import tqdm

from tlcoord._helpers import channel

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# What a job reads or copies to its export, as in common/output/model_files.cc.
_BESIDE_WEIGHTS = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "tokenizer.model*", "tekken.json", "vocab.json", "merges.txt", "chat_template.*"),
    *("additional_chat_templates/*.jinja", "licen[cs]e*", "notice*", "use_policy*", "copying*"),
)
_PARALLEL_FILES = 4
_SECONDS_BETWEEN_LOOKS = 0.1


@dataclass
class _Model:
    name: str
    revision: str
    cache: str

    def download(self, file: str, **options: Any) -> Path:
        return Path(hub.hf_hub_download(self.name, file, revision=self.revision, cache_dir=self.cache, **options))

    def sizes_on_hub(self) -> dict[str, int]:
        tree = hub.HfApi().list_repo_tree(self.name, revision=self.revision, recursive=True)
        return {entry.path: entry.size for entry in tree if hasattr(entry, "size")}


def _status_of(error: BaseException) -> int:
    return int(getattr(getattr(error, "response", None), "status_code", 0))


def _describe(error: BaseException) -> str:
    """Never the exception's own text, which may quote a token or a signed URL."""
    return f"HTTP {_status_of(error)}" if _status_of(error) else type(error).__name__


def _token_advice() -> str:
    with suppress(OSError):  # HF_HOME may be unreadable
        if hub.get_token():
            return "check that the token in use is valid and may read it"
    return f"run 'hf auth login' on {socket.gethostname()} as the job's user, or set HF_TOKEN in the job's env"


def _why_refused(error: BaseException, model: _Model, file: str) -> str | None:
    """Returns None for an error that may pass."""
    name, cache = model.name, f"{model.cache} on {socket.gethostname()}"
    reasons = {
        errors.OfflineModeIsEnabled: f"offline mode is on, and {cache} lacks {file} of {name} at {model.revision}; "
        "unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or copy the model into that cache",
        errors.GatedRepoError: f"{name} is gated; accept its terms on its page on the Hub, and {_token_advice()}",
        errors.RevisionNotFoundError: f"{name} has no branch, tag or commit '{model.revision}'; check model.revision",
        errors.RemoteEntryNotFoundError: f"{name} has no {file}; choose a whole model in Transformers' format",
        errors.HFValidationError: f"'{name}' is no valid id on the Hub; give one such as Qwen/Qwen3-0.6B",
    }
    if reason := next((text for kind, text in reasons.items() if isinstance(error, kind)), None):
        return reason
    if _status_of(error) in (401, 403, 404):
        return (
            f"the Hub has no model {name}, or does not show it ({_describe(error)}); check the spelling, "
            f"and if the model is private, {_token_advice()}"
        )
    if isinstance(error, UnicodeEncodeError) or type(error).__name__ == "LocalProtocolError":
        return "the token for the Hub has characters that no token has; copy it again"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return (
            f"{name} cannot be kept in {cache}: {os.strerror(error.errno)}; "
            "set HF_HOME to a folder that the job's user can write to, and that has space"
        )
    return None


@contextmanager
def _explaining(model: _Model, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
        if reason := _why_refused(cause, model, file):
            raise channel.Refusal(reason) from None
        raise channel.Failure(
            f"{socket.gethostname()} cannot get {file} of {model.name} from the Hub ({_describe(cause)}); "
            "check its network, its proxy and HF_ENDPOINT"
        ) from None


def _list_files(model: _Model, snapshot: Path) -> tuple[set[str], str]:
    """Returns the Hub's list. As in Transformers, the cache stands in if the Hub does not answer, with a notice."""
    try:
        return set(model.sizes_on_hub()), ""
    except Exception as error:
        cached = {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}
        notice = f"the Hub did not list {model.name} ({_describe(error)}), so the files in the cache are used"
        # If the weights are missing, their download will say so.
        return cached if _INDEX in cached else cached | {_WEIGHTS}, "" if hub.constants.HF_HUB_OFFLINE else notice


def _weight_files(model: _Model, files: set[str]) -> list[str]:
    if _WEIGHTS in files:
        return [_WEIGHTS]
    if _INDEX not in files:
        raise channel.Refusal(
            f"{model.name} has no {_WEIGHTS}, and tlcoord reads no other format; choose a revision that has one, "
            "or convert the model with Transformers' save_pretrained and give its folder as model.path"
        )
    with _explaining(model, _INDEX):
        text = model.download(_INDEX).read_bytes()
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        shards = sorted(set(json.loads(text)["weight_map"].values()))
        if shards and all(shard.endswith(".safetensors") and "/" not in shard for shard in shards):
            return [_INDEX, *shards]
    raise channel.Refusal(f"{model.name}: {_INDEX} does not map its tensors to safetensors files beside it")


def _goes_beside_weights(file: str) -> bool:
    return any(fnmatchcase(file.lower(), each) and file.count("/") == each.count("/") for each in _BESIDE_WEIGHTS)


def _resolve(model: _Model) -> dict[str, Any]:
    channel.progress(f"looking up {model.name} on the Hub")
    with _explaining(model, "config.json"):
        snapshot = model.download("config.json").parent
    model.revision = snapshot.name
    files, notice = _list_files(model, snapshot)
    needed = sorted(filter(_goes_beside_weights, files)) + _weight_files(model, files)
    return {"commit": model.revision, "files": needed, "notice": notice}


def _size_text(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


class _Download:
    """Downloads files, and reports progress whenever bytes have arrived."""

    def __init__(self, model: _Model, files: list[str], sink: TextIO) -> None:
        self._model = model
        self._sink = sink  # for what the library's progress bars draw
        self._bars: dict[str, list[Any]] = {file: [] for file in files}  # Xet has two for a file
        self._finished: set[str] = set()
        with _explaining(model, files[0]):
            self._sizes = model.sizes_on_hub()

    def run(self) -> None:
        pool = ThreadPoolExecutor(_PARALLEL_FILES)  # after an error, the calling program ends the other downloads
        waiting = {pool.submit(self._fetch, file) for file in self._bars}
        reported = None
        while waiting:
            if (signs := self._signs_of_life()) != reported:
                reported = signs
                self._report()
            ended, waiting = wait(waiting, _SECONDS_BETWEEN_LOOKS, FIRST_EXCEPTION)
            for each in ended:
                each.result()

    def _fetch(self, file: str) -> None:
        def make_bar(**options: Any) -> Any:
            bar = tqdm(total=options.get("total"), initial=options.get("initial", 0), file=self._sink, disable=False)
            self._bars[file].append(bar)
            return bar

        with _explaining(self._model, file):
            self._model.download(file, tqdm_class=make_bar)
        self._finished.add(file)

    def _signs_of_life(self) -> object:
        # Another job on this node may be downloading the same file, which this one then only waits for.
        blobs = Path(self._model.cache, "--".join(["models", *self._model.name.split("/")]), "blobs")
        partial = 0
        for path in blobs.glob("*.incomplete"):
            with suppress(OSError):
                partial += path.stat().st_size
        return partial, len(self._finished), [bar.n for bars in self._bars.values() for bar in bars]

    def _report(self) -> None:
        done = total = 0
        for file, bars in self._bars.items():
            size = self._sizes.get(file, 0)
            total += size
            done += size if file in self._finished else min(size, max((int(bar.n) for bar in bars), default=0))
        amount = f"{_size_text(done)} of {_size_text(total)} ({100 * done // max(total, 1)}%)"
        channel.progress(f"downloading {self._model.name}: {amount}")


def main(request: dict[str, Any]) -> None:
    model = _Model(request["name"], request["revision"], request["cache"])
    hub.logging.set_verbosity(hub.logging.CRITICAL)  # its warnings quote URLs and other exceptions
    if "files" in request:
        with open(os.devnull, "w") as sink:
            _Download(model, request["files"], sink).run()
    else:
        channel.send(json.dumps(_resolve(model)).encode())
