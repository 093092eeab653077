"""A request sets its own draft length. The real engine's model drafts for itself, so every draft is accepted."""

import pytest

BODY = {"prompt": [5, 6, 7], "max_tokens": 21, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


def test_a_request_shortens_its_drafts_and_gets_the_same_tokens(live):
    replies = [live.http.post("/v1/completions", json=BODY | {"speculative.n_max": n}).json() for n in (0, 1, 3, 99)]
    assert [reply["timings"].get("draft_n_accepted", 0) for reply in replies] == [0, 10, 15, 16]
    assert len({tuple(reply["choices"][0]["token_ids"]) for reply in replies}) == 1


@pytest.mark.parametrize(("name", "value"), [("n_max", -1), ("n_min", -1), ("synth_len", 2)])
def test_bad_bounds_and_forced_acceptance_are_refused_by_name(live, name, value):
    response = live.http.post("/v1/completions", json=BODY | {f"speculative.{name}": value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, f"speculative.{name}")
