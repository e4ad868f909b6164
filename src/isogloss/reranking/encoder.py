"""Loading sentence-transformers models, and embedding words or texts with them through a cache in SQLite."""

import logging
import os
import sqlite3
import threading
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np

from isogloss.cache import make_key, stat_files
from isogloss.compute.threads import split_range
from isogloss.core.arrays import Floats
from isogloss.core.errors import InputError, import_optional
from isogloss.core.keys import Keys, Words, normalize_tokens
from isogloss.core.progress import Progress, ProgressCallback, ignore_progress
from isogloss.core.storage import get_cache_directory

log = logging.getLogger(__name__)

type Task = Literal["query", "document"]

# The inputs per forward pass, and per cache transaction, which bounds the work lost to an interruption; set by hand.
WORD_BATCH_SIZES, TEXT_BATCH_SIZES = (256, 4096), (32, 256)
# The last variable stops transformers from requesting a safetensors conversion from the hub.
DISABLING_VARIABLES = "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS", "DISABLE_SAFETENSORS_CONVERSION"
PROBE_TEXT = "\nHas this model changed?"  # cannot collide with a word, since words contain no line break


class Encoder:
    """A sentence-transformers model, given by hub name or directory. It is loaded at the first cache miss."""

    def __init__(self, model: str, device: str = "cpu") -> None:
        self.name, self.device = model, device
        self._is_local = Path(self.name).is_dir()
        identity = stat_files([Path(self.name).absolute()]) if self._is_local else self.name
        self._path = get_cache_directory() / f"{make_key(identity, of_code=False)}.isogloss.sqlite"
        self._cached_rows: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def __call__(self, words: Sequence[str]) -> Floats:
        """Return the unit embeddings of the normalized `words`, as float32 of shape (words, dimensions)."""
        forms = normalize_tokens([word.encode(errors="replace").decode() for word in words])
        return self._embed_cached(forms, forms, WORD_BATCH_SIZES)

    def embed_texts(
        self, texts: Sequence[str], task: Task, prompt: str | None, progress: ProgressCallback = ignore_progress
    ) -> Floats:
        """Return the unit embeddings of `texts`, as float32 of shape (texts, dimensions).

        Args:
            texts: Queries or documents. The cache stores their hashes, not the texts.
            task: Which of the two they are. It selects the model's prompt and route.
            prompt: The prefix of each text, or None for the one that the model declares.
            progress: Called after each batch is cached.
        """
        keys = [f"\n{make_key(task, prompt, text, of_code=False)}" for text in texts]
        return self._embed_cached(keys, texts, TEXT_BATCH_SIZES, task, prompt, progress)

    def _embed_cached(
        self,
        keys: Sequence[str],
        texts: Sequence[str],
        batch_sizes: tuple[int, int],
        task: Task | None = None,
        prompt: str | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> Floats:
        """Return the embeddings of `texts`, encoding only those whose cache `keys` are missing."""
        with self._lock:
            self._load_cached([key for key in {PROBE_TEXT, *keys} if key not in self._cached_rows])
            if not self._cached_rows.keys() >= set(keys):
                self._invalidate_stale_cache()
                missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in self._cached_rows}
                log.info(f"Encoding {len(missing):,} {'texts' if task else 'words'} with {self.name}.")
                if task == "query" and prompt is None and not any(self._model.prompts.values()):
                    log.info(f"{self.name} declares no prompts. If its model card prescribes some, pass them.")
                order = sorted(missing, key=lambda key: (len(missing[key]), key))
                for part in split_range(len(order), batch_sizes[1]):
                    rows = self._encode_texts([missing[key] for key in order[part]], batch_sizes[0], task, prompt)
                    self._store_rows(dict(zip(order[part], map(bytes, rows), strict=True)))
                    progress(Progress(f"encoding with {self.name}", part.stop, len(order)))
            buffer = b"".join(self._cached_rows[key] for key in keys)
        return np.frombuffer(buffer, np.float16).reshape(len(keys), -1).astype(np.float32)

    def _open_database(self) -> closing[sqlite3.Connection]:
        """Return a connection to this model's cache, creating the database if necessary."""
        get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        database = sqlite3.connect(self._path)
        database.execute("CREATE TABLE IF NOT EXISTS words (word TEXT PRIMARY KEY, row BLOB)")
        return closing(database)

    def _load_cached(self, forms: Sequence[str]) -> None:
        """Load the rows of `forms` that the database contains into memory. Database errors count as misses."""
        with suppress(OSError, sqlite3.Error), self._open_database() as database:
            for form in forms:
                self._cached_rows.update(database.execute("SELECT word, row FROM words WHERE word = ?", [form]))

    def _store_rows(self, rows: dict[str, bytes]) -> None:
        """Add `rows`, float16 bytes by word, to the in-memory cache and, if it is writable, the database."""
        self._cached_rows |= rows
        with suppress(OSError, sqlite3.Error), self._open_database() as database, database:
            database.executemany("INSERT OR REPLACE INTO words VALUES (?, ?)", rows.items())

    def _invalidate_stale_cache(self) -> None:
        """Clear the cache if the embedding of `PROBE_TEXT` has changed, as when a hub name gets new weights."""
        current, cached = (
            self._encode_texts([PROBE_TEXT])[0],
            np.frombuffer(self._cached_rows.get(PROBE_TEXT, b""), np.float16),
        )
        if current.shape != cached.shape or not np.allclose(current, cached, atol=0.01):
            self._cached_rows.clear()
            with suppress(OSError):
                self._path.unlink()
            self._store_rows({PROBE_TEXT: current.tobytes()})

    def _encode_texts(
        self, texts: list[str], batch_size: int = 1, task: Task | None = None, prompt: str | None = None
    ) -> Floats:
        """Return the model's unit embeddings of `texts`, as float16 of shape (texts, dimensions)."""
        encode, torch = (
            getattr(self._model, f"encode_{task}" if task else "encode"),
            import_optional("torch", "encoder"),
        )
        use_bfloat16 = self.device == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
            rows = encode(texts, prompt=prompt, batch_size=batch_size, convert_to_tensor=True, show_progress_bar=False)
        return np.asarray(torch.nn.functional.normalize(rows.float()).cpu().numpy(), np.float16)

    @cached_property
    def _model(self) -> Any:
        """The model `name` on `device`, loaded on first use."""
        return load_model(self.name, self.device)


def _is_downloaded(name: str) -> bool:
    """Return True if the hub's local cache has the module list of the model `name`, or records that it has none."""
    hub, cache_directory = import_optional("huggingface_hub", extra="encoder"), os.getenv("SENTENCE_TRANSFORMERS_HOME")
    repositories = [name] if "/" in name else [name, f"sentence-transformers/{name}"]
    return any(
        hub.try_to_load_from_cache(repository, "modules.json", cache_directory) is not None
        for repository in repositories
    )


def load_model(name: str, device: str = "cpu") -> Any:
    """Return the sentence-transformers model `name`, a hub name or a directory, on the torch `device`.

    A model that was downloaded before is loaded without contacting the hub. Weights must be safetensors.
    """

    def reject_pickle(path: object, *_: object, **__: object) -> NoReturn:
        raise InputError(f"{path} is a pickle, which isogloss never opens. Save the model as safetensors.")

    for variable in DISABLING_VARIABLES:
        os.environ.setdefault(variable, "1")
    library, is_local = import_optional("sentence_transformers", extra="encoder"), Path(name).is_dir()
    for pickle_path in Path(name).rglob("pytorch_model.bin") if is_local else ():
        if not pickle_path.with_name("model.safetensors").exists():
            reject_pickle(pickle_path)
    from unittest import mock  # deferred, because it imports asyncio

    options = {"device": device.removeprefix("torch-"), "model_kwargs": {"use_safetensors": True}}
    try:
        # use_safetensors governs only the transformer. Modules such as Dense fall back to torch.load, with no option.
        with mock.patch("torch.load", reject_pickle):
            if not is_local and _is_downloaded(name):
                try:
                    return library.SentenceTransformer(name, local_files_only=True, **options)
                except (OSError, TypeError, ValueError) as error:  # an interrupted download is completed below
                    if isinstance(error, InputError):
                        raise
            log.info(f"{'Loading' if is_local else 'Downloading'} {name}.")
            return library.SentenceTransformer(name, local_files_only=is_local, **options)
    except Exception as error:  # the hub client, the tokenizer and the weight loader share no exception type
        raise InputError(f"Cannot load the encoder {name}: {str(error).partition('\n')[0]}") from error


def check_has_words(spaces: Mapping[str, Keys]) -> None:
    """Raise `InputError` unless the keys of each of `spaces`, which are given by name, are words."""
    for name, keys in spaces.items():
        if not isinstance(keys, Words):
            raise InputError(f"encoder requires word keys, but the space {name} has no words. Omit --encoder.")


get_encoder = lru_cache(maxsize=1)(Encoder)
"""Return the `Encoder` for a model and a device. The last one is reused, because loading a model takes seconds."""
