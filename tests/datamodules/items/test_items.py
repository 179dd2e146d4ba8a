import json
import os

import numpy as np
import pandas as pd
import pytest

from datamodules.errors import UsageError
from datamodules.items.table import read_item_list
from datamodules.options import DataOptions
from datamodules.reading import read_log

LOG = pd.DataFrame({"user": 1, "item": ["1", "2", "3", "bare"]})
IDS = ["1", "2", "3", "cold"]
TITLES = ["red running shoe", "red walking shoe", "blue wool hat", "warm wool hat"]
VECTORS = np.array([[1.5, 0, 0.1], [1.5, 0.1, 0], [0, 2.5, 0.1], [0.1, 2.5, 0]])


def content(items, **options):
    log = read_log(LOG, DataOptions(**options), items=items)
    assert log.vocabulary.ids[log.events.items].tolist() == LOG["item"].tolist()
    assert log.queries.history.content is log.events.content
    return {name: rows[log.vocabulary.encode([*IDS, "bare"])] for name, rows in log.events.content.items()}


@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        ("attributes", {"brand": ["x", "x", "y", "y"]}),
        ("attributes", {"category": ["Shoes > Fast", "Shoes > Slow", "Hats > Blue", "Hats > Warm"]}),
        ("attributes", {"tags": [[1, 2], [1, 3], [4, 5], [6, 4]]}),
        ("attributes", {"tags": ["['a', 'b']", "['a']", "['c']", "['d', 'c']"]}),
        ("attributes", {"size": [1, 1, 2, 2]}),
        ("text", {"title": TITLES}),
        ("vectors", {"look": list(VECTORS)}),
        ("vectors", {"look": [str(row) for row in VECTORS.tolist()]}),
        ("vectors", {f"e{place}": VECTORS[:, place] for place in range(3)}),
    ],
)
def test_like_items_get_like_unit_rows(kind, columns):
    ((name, rows),) = content(pd.DataFrame({"Item ID": IDS, **columns})).items()
    assert (name, rows.dtype) == (kind, np.float32)
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), [1, 1, 1, 1, 0], atol=1e-6)
    np.testing.assert_allclose((rows @ rows.T)[:4, :4], np.kron(np.eye(2), np.ones((2, 2))), atol=0.12)


def test_a_json_map_and_a_row_for_each_tag_are_alike(tmp_path):
    tags = dict(zip(IDS, [[1, 2], [1], [2, 3], [3]], strict=True))
    (tmp_path / "items.json").write_text(json.dumps(tags))
    long = pd.Series(tags, name="attributes").explode().rename_axis("item").reset_index().astype(str)
    long["attributes"] = "tag " + long["attributes"]
    np.testing.assert_array_equal(content(tmp_path / "items.json")["attributes"], content(long)["attributes"])


def test_id_is_the_key_and_city_an_attribute():
    assert set(content(pd.DataFrame({"city": list("aabb"), "id": IDS}))) == {"attributes"}


def test_near_places_share_more_than_far_ones():
    random = np.random.default_rng(0)
    places = pd.DataFrame({"item": range(400), "lat": random.random(400), "lon": random.random(400)})
    log = read_log(LOG, items=places)
    rows = log.events.content["attributes"][log.vocabulary.encode(places["item"].astype(str))]
    points = places["lat"].to_numpy() + 1j * places["lon"].to_numpy()
    distances, likeness = np.abs(points - points[:, None]), rows @ rows.T
    assert likeness[distances < 0.05].mean() > 0.3 > 0.05 > likeness[distances > 0.5].max()


def test_wide_content_is_narrowed_whatever_the_order_of_rows_and_the_events():
    random = np.random.default_rng(0)
    words = [" ".join(f"w{word}" for word in random.integers(0, 500, 8)) for _ in range(300)]
    items = pd.DataFrame({"item": [*IDS, *map(str, range(10, 306))], "title": words})
    rows = content(items)["text"]
    assert rows.shape[1] == 256
    np.testing.assert_array_equal(rows, content(items.sample(frac=1, random_state=1))["text"])
    other = read_log(LOG[:1], items=items)
    np.testing.assert_array_equal(rows[:4], other.events.content["text"][other.vocabulary.encode(IDS)])
    assert other.titles[other.vocabulary.encode(IDS)].tolist() == words[:4]


def test_a_sentence_model_gives_the_mean_of_its_tokens(tmp_path):
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TITLES).split()))]
    tokenizer = BertTokenizer(vocab={word: code for code, word in enumerate(words)})
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BertModel(BertConfig(vocab_size=len(words), **sizes)).eval()
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    items = pd.DataFrame({"item": IDS, "title": ["shoe", *TITLES[1:3], None]})
    rows = content(items, text_model=str(tmp_path))["text"]
    alone = model(**tokenizer("shoe", return_tensors="pt")).last_hidden_state[0].mean(0).detach().numpy()
    np.testing.assert_allclose(rows[0], alone / np.linalg.norm(alone), atol=1e-5)
    assert not rows[3:].any()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"item": ["x", "y"], "brand": "a"}, r"No id in 'item' .* is an item of the log"),
        ({"thing": ["1", "2"], "brand": "a"}, "needs item_id"),
        ({"item": ["1", "2", "3"], "vector": [[0.5, 1], [0.5, 1], [0.5]]}, "does not have 2 numbers"),
    ],
)
def test_faulty_item_tables(columns, message):
    with pytest.raises(UsageError, match=message):
        read_log(LOG, items=pd.DataFrame(columns))


def test_items_of_another_type_are_refused():
    with pytest.raises(UsageError, match=r"items must be a path, .* not a dict"):
        read_log(LOG, items={"1": [1], "2": [1]})


def test_a_sentence_model_without_any_text_is_pointed_out():
    log = read_log(LOG, DataOptions(text_model="unused"), items=pd.DataFrame({"item": IDS, "brand": "x"}))
    assert log.notes[-1].startswith("--text-model is not used")


@pytest.mark.parametrize(
    "body",
    [
        "007\r\n\r\nNew York \r\n007",
        "item_id\n007\nNew York\n",
        "Item ID\n007\nNew York\n",
        "why;Item\nx;007\ny;New York",
    ],
)
def test_lists_of_items(tmp_path, body):
    (tmp_path / "list").write_bytes(body.encode())
    assert read_item_list(tmp_path / "list") == ["007", "New York"]


@pytest.mark.parametrize("body", ["", "\n", "item_id\n", "item_id,reason\r\n"])
def test_a_list_may_be_empty(tmp_path, body):
    (tmp_path / "list").write_bytes(body.encode())
    assert read_item_list(tmp_path / "list") == []


def test_a_list_from_a_pipe():
    reader, writer = os.pipe()
    with os.fdopen(reader):
        os.write(writer, b"007\nB12\n")
        os.close(writer)
        assert read_item_list(f"/dev/fd/{reader}") == ["007", "B12"]


def test_the_spelling_of_a_label_does_not_matter():
    log = pd.DataFrame({"user": 1, "item": list("abcd")})

    def attributes(*brands):
        return read_log(log, items=pd.DataFrame({"item_id": list("abcd"), "brand": brands})).events.content[
            "attributes"
        ]

    np.testing.assert_array_equal(attributes("Cr\u00e8me", "CRE\u0300ME", "Zed", "zed."), attributes(*"ccZZ".upper()))
