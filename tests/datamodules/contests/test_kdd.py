import numpy as np
import pytest

from datamodules.contests.kdd.clicks import NANOSECONDS_PER_STEP, is_kdd_folder, read_kdd
from datamodules.contests.kdd.phases import PHASES, phase_copies, phase_counts, split_clicks
from datamodules.errors import UsageError
from datamodules.vocabulary import NO_ITEM, Vocabulary
from tests.generated import write_kdd_folder


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kdd")
    lines, asked = write_kdd_folder(folder, n_users=110)
    return read_kdd(folder), lines, asked


def lines_of(log, events):
    """The (user, item, time, phase) of every line that the events stand for."""
    users, items = log.sequence_ids[events.owners].astype(int), log.vocabulary.ids[events.items].astype(int)
    times = events.times // NANOSECONDS_PER_STEP / 2**53
    copies = enumerate(phase_copies(events))
    return sorted((users[row], items[row], times[row], phase) for phase, rows in copies for row in rows)


def test_phases_merge_without_losing_a_line_or_a_digit(written):
    log, lines, _ = written
    assert lines_of(log, log.events) == sorted(lines.itertuples(index=False, name=None))
    assert len(log.events) == len(lines.drop_duplicates(["user", "item", "time"])) < len(lines)
    assert (np.diff(log.events.times)[log.events.positions[1:] > 0] >= 0).all()


def test_a_query_has_its_phase_and_every_earlier_click(written):
    log, lines, asked = written
    asked, distinct = asked.set_index("user"), lines.drop_duplicates(["user", "item", "time"]).sort_values("time")
    assert sorted(log.query_ids.astype(int)) == sorted(asked.index)
    for row, user in enumerate(log.query_ids.astype(int)):
        query = log.queries.take([row])
        earlier = distinct[(distinct["user"] == user) & (distinct["time"] < asked.loc[user, "time"])]
        assert log.vocabulary.ids[query.history.items].astype(int).tolist() == earlier["item"].tolist()
        assert query.coming["phase"] == asked.loc[user, "phase"]


def test_each_level_follows_the_held_out_click_rule(written):
    log, lines, asked = written
    events, queries = log.events, {row.user: (row.phase, row.time) for row in asked.itertuples()}
    for _ in range(2):
        expected = {}
        for user, (phase, time) in queries.items():
            own = lines[(lines["user"] == user) & (lines["phase"] == phase) & (lines["time"] < time)]
            if len(own) >= 3:
                expected[user] = own["item"].iloc[own["time"].argmax()]
                queries[user] = phase, own["time"].max()
        lines = lines[lines["item"] != lines["user"].map(expected)]
        fold = split_clicks(events)
        events, held = fold.visible, fold.held_out.queries
        users = log.sequence_ids[np.searchsorted(events.keys, held.history.keys)].astype(int)
        assert dict(zip(users, log.vocabulary.ids[fold.held_out.targets.values].astype(int), strict=True)) == expected
        assert lines_of(log, events) == sorted(lines.itertuples(index=False, name=None))
        assert (held.history.times < held.coming["time"][held.history.owners]).all()
        assert phase_counts(events, phase_copies(events)).sum() == len(lines)


def test_vectors_are_unit_rows(written):
    log = written[0]
    text, image = log.events.content["text"], log.events.content["image"]
    seven, lacking, unclicked = log.vocabulary.encode(["7", "5", "300"])
    raw = np.cos(2 * np.pi * 7 / 300 + np.arange(6))
    np.testing.assert_allclose(text[seven], raw / np.linalg.norm(raw), atol=1e-6)
    assert image.shape[1] == 4 and not text[lacking].any()
    assert text[unclicked].any() and log.events.counts[unclicked] == 0


def test_missing_files_are_named_and_a_flat_folder_reads_the_same(tmp_path):
    write_kdd_folder(tmp_path, range(2), n_users=30, vectors=False)
    (tmp_path / "underexpose_train/underexpose_train_click-0.csv").unlink()
    log = read_kdd(tmp_path)
    assert "underexpose_train_click-0.csv, underexpose_item_feat.csv" in log.notes[-1]
    for path in list(tmp_path.rglob("*.csv")):
        path.rename(tmp_path / path.name)
    assert is_kdd_folder(tmp_path) and not is_kdd_folder(tmp_path / "underexpose_train")
    assert read_kdd(tmp_path).events.fingerprint == log.events.fingerprint


def test_clicks_of_one_moment_keep_the_order_of_their_first_lines(tmp_path):
    (tmp_path / "underexpose_train_click-0.csv").write_text("1,7,0.6\n1,9,0.5\n1,3,0.5\n1,9,0.5\n")
    (tmp_path / "underexpose_train_click-40.csv").write_text("1,7,0.5\n1,3,0.5\n")
    (tmp_path / "underexpose_item_feat.csv").write_text("3.0,[0.1],[0.3]\n")
    log = read_kdd(tmp_path)
    assert log.vocabulary.ids[log.events.items].tolist() == ["9", "3", "7", "7"]
    assert log.events.columns[PHASES].tolist() == [1, 1 + 2**40, 2**40, 1]
    assert "matches a click" in log.notes[-1]


def test_a_runs_vocabulary_marks_other_items_unknown(tmp_path):
    (tmp_path / "underexpose_train_click-0.csv").write_text("1,007,0.5\n1,8,0.6\n")
    (tmp_path / "underexpose_test_click-0.csv").touch()
    log = read_kdd(tmp_path, Vocabulary.of(["007"]))
    assert log.events.items.tolist() == [0, NO_ITEM] and log.events.columns[PHASES].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train_click-1", "item,user,time\n1,2,0.5\n", "should have no header"),
        ("train_click-1", "1,2\n", "lines of user,item,time"),
        ("train_click-1", "1,2,\n", "a time from 0 to 1"),
        ("train_click-1", "1,2,1590000000\n", "a time from 0 to 1"),
        ("train_click-1", "1,2,0.5\n1201.0,2,0.5\n", "'1201.0' in 'user' on line 2"),
        ("train_click-1", '1,"1,201",0.5\n', "plain digits"),
        ("train_click-0", "", "holds no clicks"),
        ("test_qtime-0", "1,0.7\n1,0.8\n", "two queries"),
        ("item_feat", "2,0.1,0.2\n", "text numbers"),
        ("item_feat", "2,[0.1, 0.2],[0.3]\n3,[0.1],[0.3]\n", "all of one length"),
    ],
)
def test_a_malformed_file_is_the_users_mistake(tmp_path, name, text, message):
    (tmp_path / "underexpose_train_click-0.csv").write_text("1,2,0.5\n")
    (tmp_path / f"underexpose_{name}.csv").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_kdd(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_clicks_that_a_spreadsheet_saved_again_read_the_same(tmp_path, encoding):
    path = tmp_path / "underexpose_train_click-0.csv"
    path.write_text("1,2,0.9837634760241426\n1,3,0.98376\n2,3,0.98377\n")
    clean = read_kdd(tmp_path).events.fingerprint
    lines = ["user_id;item_id;time", "1;2;0,9837634760241426", ";;", "1; 3;0,98376", "2;3;0,98377"]
    path.write_text("\r\n".join(lines), encoding)
    assert read_kdd(tmp_path).events.fingerprint == clean
