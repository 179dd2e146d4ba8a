"""Tags, text and vectors to one unit row for each item. `owners` gives the item of each row of the input."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.events import Arrays
from datamodules.utils.threads import thread_limit, using_threads

MAX_WIDTH = 256
MAX_TOKENS = 128
BATCH = 64


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Scales each row to length 1. A row of zeros, which stands for no vector, stays as it is."""
    rows = np.asarray(rows, np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)


def from_tags(tags: Mapping[str, pd.Series], owners: np.ndarray, size: int) -> np.ndarray:
    """The tf-idf vector of each item's set of `column=word` tags."""
    documents: list[list[str]] = [[] for _ in range(size)]
    for name, column in tags.items():
        spelling = _one_spelling({word for words in column for word in words})
        for owner, words in zip(owners.tolist(), column, strict=True):
            documents[owner] += [f"{name}={spelling[word]}" for word in words if word]
    return _tf_idf([sorted(set(words)) for words in documents], analyzer=list)


def from_text(prose: Mapping[str, pd.Series], owners: np.ndarray, size: int, model: str | None) -> np.ndarray:
    """The vector of each item's joined texts: from the sentence model if one is named, or else tf-idf."""
    pieces: list[set[tuple[int, str]]] = [set() for _ in range(size)]
    for place, column in enumerate(prose.values()):
        for owner, text in zip(owners.tolist(), column.tolist(), strict=True):
            pieces[owner].add((place, text))
    documents = [". ".join(text for _, text in sorted(own) if text) for own in pieces]
    if model:
        return _reduced(_embedded(documents, model))
    return _tf_idf(documents, strip_accents="unicode", sublinear_tf=True)


def from_vectors(blocks: Arrays, owners: np.ndarray, size: int) -> np.ndarray:
    """The given vectors side by side, each scaled to length 1, and summed over an item's rows."""
    rows = np.hstack([unit_rows(blocks[name]) for name in sorted(blocks)])
    sums = np.zeros((size, rows.shape[1]), np.float32)
    np.add.at(sums, owners, rows)
    return _reduced(unit_rows(sums))


def _one_spelling(words: set[str]) -> dict[str, str]:
    """Maps labels that differ only in case, Unicode form or a closing full stop to the first of them."""
    firsts: dict[str, str] = {}
    return {
        word: firsts.setdefault(unicodedata.normalize("NFKC", word).casefold().removesuffix("."), word)
        for word in sorted(words)
    }


def _tf_idf(documents: list[Any], **settings: Any) -> np.ndarray:
    """tf-idf over the terms that at least two items share, since the others make no two items similar."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    try:
        return _reduced(TfidfVectorizer(min_df=2, dtype=np.float32, **settings).fit_transform(documents))
    except ValueError:  # there are no such terms
        return np.zeros((len(documents), 0), np.float32)


def _reduced(rows: Any) -> np.ndarray:
    """Dense unit rows, projected by a truncated SVD if they are wider than MAX_WIDTH."""
    if rows.shape[1] <= MAX_WIDTH:
        return unit_rows(rows if isinstance(rows, np.ndarray) else rows.toarray())
    from sklearn.utils.extmath import randomized_svd

    with using_threads(thread_limit()):
        _, _, basis = randomized_svd(rows, min(MAX_WIDTH, rows.shape[0]), n_iter=4, random_state=0)
    return unit_rows(rows @ basis.T)


def _embedded(documents: list[str], name: str) -> np.ndarray:
    """The mean of a sentence model's token vectors."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    torch.set_num_threads(thread_limit() or torch.get_num_threads())
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = AutoModel.from_pretrained(name, trust_remote_code=False, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise UsageError(f"--text-model {name} cannot be loaded: {str(error).splitlines()[0]}") from None
    model = model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu").eval()
    limit = min(MAX_TOKENS, getattr(model.config, "max_position_embeddings", MAX_TOKENS))
    lengths = np.array([len(document) for document in documents])
    order = np.argsort(lengths, kind="stable")  # similar lengths need little padding
    order = order[lengths[order] > 0]
    means = np.zeros((len(documents), model.config.hidden_size), np.float32)
    for start in range(0, len(order), BATCH):
        rows = order[start : start + BATCH]
        texts = [documents[row] for row in rows]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=limit, return_tensors="pt").to(model.device)
        with torch.inference_mode():
            mask = batch["attention_mask"].unsqueeze(-1)
            sums = (model(**batch).last_hidden_state * mask).sum(1)
            means[rows] = (sums / mask.sum(1).clamp(min=1)).cpu().numpy()
    return unit_rows(means)
