import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi.testclient import TestClient

import nextstop
from nextstop.commands.serve import MAX_BYTES, create_app
from nextstop.specs import dump_spec, load_spec
from tests.support import CLI, clicks, shrunk

FRAME = clicks()


def fit_small(name, folder):
    (folder / "spec.yaml").write_text(dump_spec(shrunk(load_spec(name).config), {}))
    return nextstop.fit(folder / "spec.yaml", FRAME, out=folder / "run", split="none", quiet=True)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    run = fit_small("auto", tmp_path_factory.mktemp("served"))
    with subprocess.Popen(
        [*CLI, "serve", "--run", run.path, "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as server:
        address = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
        with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
            yield run, client
        server.terminate()


def test_answers_equal_recommends_under_load(served):
    run, client = served
    histories = FRAME.groupby("session_id")["item_id"].agg(list).tolist()[:48]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda items: client.post("/recommend", json={"history": items}).json(), histories))
    expected = run.recommend(histories)
    assert [item for answer in answers for item in answer["items"]] == expected["item_id"].tolist()
    assert [score for answer in answers for score in answer["scores"]] == pytest.approx(expected["score"], abs=1e-5)


def test_a_batch_may_mix_bare_timed_and_empty_histories(served):
    run, client = served
    own = FRAME[FRAME["session_id"] == "s0"]
    timed = {"history": own["item_id"].tolist(), "times": own["timestamp"].tolist()}
    body = {"queries": [{"history": ["i4"]}, timed, {"history": []}], "k": 3, "excluded": ["i5"]}
    results = client.post("/recommend/batch", json=body).json()["results"]
    for result, data in zip(results, (["i4"], own, []), strict=True):
        assert result["items"] == run.recommend(data, k=3, excluded=["i5"])["item_id"].tolist()
    assert client.post("/recommend", json={"history": ["i4"], "allowed": ["i9"]}).json()["items"] == ["i9"]


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        ("{", 422, "JSON"),
        ('{"history": "i1"}', 422, "history"),
        ('{"history": [NaN]}', 422, "history"),
        ('{"history": ["i1"], "k": 0}', 422, "k"),
        ('{"history": ["i1"], "kk": 1}', 422, "kk"),
        ('{"history": ["i1"], "times": [1, 2]}', 422, "times"),
        ('{"history": ["i1"], "times": ["soon"]}', 422, "soon"),
        ('{"history": ["i1"], "context": {"mood": 1}}', 422, "mood"),
        (f'{{"history": {[1] * 10_001}}}', 422, "at most"),
        (" " * (MAX_BYTES + 1), 413, "larger"),
    ],
    ids=range(10),
)
def test_a_bad_request_is_refused_with_its_cause_and_the_server_stays_up(served, content, status, cause):
    response = served[1].post("/recommend", content=content, headers={"Content-Type": "application/json"})
    assert response.status_code == status and cause in response.json()["detail"]
    assert served[1].get("/health").json()["status"] == "ready"


def test_the_api_is_described(served):
    assert set(served[1].get("/openapi.json").json()["paths"]) == {
        "/recommend",
        "/recommend/batch",
        "/events",
        "/health",
    }


def test_a_contest_run_is_not_served(tmp_path):
    with pytest.raises(nextstop.UsageError, match="contest"):
        create_app(fit_small("debias_contest", tmp_path))


def test_a_run_with_side_columns_takes_fields_and_context():
    frame = FRAME.assign(hint=FRAME["item_id"])
    features = {"features": {"hint": {"kind": "categorical", "known": True}}}
    client = TestClient(create_app(nextstop.fit("mlp_smf", frame, split="none", epochs=15, overrides=features)))
    body = {"history": ["i1"], "fields": {"hint": ["i1"]}, "k": 1}
    assert "coming.hint" in client.post("/recommend", json=body).json()["detail"]
    assert client.post("/recommend", json=body | {"context": {"hint": "i3"}}).json()["items"] == ["i3"]


def test_the_time_of_the_coming_event_is_taken_by_any_run_with_times(served):
    query = {"history": ["i3", "i4"], "times": [1_700_000_000, 1_700_000_060]}
    plain, dated = (
        served[1].post("/recommend", json=query | more) for more in ({}, {"context": {"time": 1_800_000_000}})
    )
    assert dated.status_code == 200 and dated.json() == plain.json()
