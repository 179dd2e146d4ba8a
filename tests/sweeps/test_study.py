import pytest
from optuna.distributions import FloatDistribution

from datamodules.errors import UsageError
from sweeps.storage import Storage
from sweeps.study import Study, TrialFailed
from zoo.budget import Budget

SPACE = {"x": FloatDistribution(0, 1)}


def work(folder, objective, total, identity="same"):
    study = Study(Storage(folder, None), "study", {"data set": identity})
    list(study.work(objective, SPACE, {"x": 0.5}, total, 0, Budget()))
    return study


def test_the_total_counts_earlier_trials_and_resuming_draws_afresh(tmp_path):
    for total in (3, 6, 6):
        study = work(tmp_path, lambda number, values, report: values["x"], total)
    tried = [trial.params["x"] for trial in study.trials]
    assert tried[0] == 0.5 and len(set(tried)) == len(tried) == 6 and study.best().value == max(tried)
    with pytest.raises(UsageError, match="another data set"):
        work(tmp_path, None, 7, identity="changed")


def test_poor_trials_are_pruned_and_a_failure_is_alone(tmp_path):
    def objective(number, values, report):
        if number == 2:
            raise TrialFailed("diverged")
        for epoch in range(1, 20):
            report(epoch, values["x"] * epoch)
        return values["x"] * 19

    study = work(tmp_path, objective, 12)
    table = study.table()
    assert table["failure"][2] == "diverged" and len(table) == 12
    assert (table["state"] == "pruned").sum() >= 4 and table[table["state"] == "pruned"]["epochs"].max() < 10
    assert study.importances() == {"x": 1}


def test_an_interrupted_trial_is_run_again(tmp_path):
    def interrupted(number, values, report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        work(tmp_path, interrupted, 2)
    assert work(tmp_path, lambda *_: 1.0, 2).table()["x"].tolist()[0] == 0.5
