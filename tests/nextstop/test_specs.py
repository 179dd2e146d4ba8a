import pytest

from datamodules.errors import UsageError
from nextstop.specs import load_spec


def test_extending_nesting_and_overriding(tmp_path):
    (tmp_path / "wide.yaml").write_text("extends: sasrec\nwidth: 128\ntrain: {patience: 9}")
    (tmp_path / "mix.yaml").write_text("extends: booking_blend\nmembers: {gru: null, mlp: {extends: wide.yaml}}")
    overrides = ["members.mlp.train.learning_rate=1e-3", "search.members.mlp.layers={low: 1, high: 2}"]
    spec = load_spec(tmp_path / "mix.yaml", overrides)
    member = spec.config.members["mlp"]
    assert (member.kind, member.width, member.train.patience, member.train.learning_rate) == ("sasrec", 128, 9, 0.001)
    assert list(spec.config.active) == ["mlp", "xlnet"] and spec.run["split"] == "folds"
    assert spec.config.search["members.mlp.layers"].high == 2
    assert {part.train.epochs for part in spec.config.with_epochs(7).parts().values()} == {7}


@pytest.mark.parametrize(
    ("model", "override", "message"),
    [
        ("sasrek", "width=8", "Did you mean 'sasrec'"),
        ("sasrec", "widht=8", "Did you mean 'width'"),
        ("sasrec", "learning_rate=0.1", "Did you mean 'train.learning_rate'"),
        ("booking_blend", "members.gru.train.epoch=1", "'members.gru.train.epoch'. Did you mean 'epochs'"),
        ("sasrec", "dropout=2", "dropout=2"),
        ("sasrec", "heads=5", "multiple of heads"),
        ("sasrec", "width", "looks like"),
        ("missing.yaml", "width=8", "no spec file"),
    ],
)
def test_mistakes_are_named(model, override, message):
    with pytest.raises(UsageError, match=message):
        load_spec(model, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: spec.yaml", "extend itself"),
        ("extends: sasrec\nwidth: 8\nwidth: 16", "line 3.*twice"),
        ("extends: sasrec\n\twidth: 8", "line 2"),
        ("kind: !!python/object/apply:os.getcwd []", "constructor"),
        ("kind: os:getcwd", "Unknown kind"),
        ("width: 8", "extends"),
        ("", "not a spec"),
        ("a: " + "[" * 40 + "]" * 40, "deep"),
        ("a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "values"),
        ("#" * 2**21, "larger"),
    ],
    ids=range(10),
)
def test_bad_files_are_refused(tmp_path, text, message):
    (tmp_path / "spec.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_spec(tmp_path / "spec.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spec_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "spec.yaml").write_text("description: Café visits\r\nextends: sasrec\r\nwidth: 8\r\n", encoding)
    assert load_spec(tmp_path / "spec.yaml").config.description == "Café visits"
