import pytest

from tests.scheduling.clients import adam, create, data, probe, same, train
from tests.server import wait_until

pytestmark = pytest.mark.slow

SEQUENCES, LENGTH = 600, 201  # a hundred passes, in one request


def test_a_cancel_or_a_finish_ends_training_at_the_worker_and_leaves_no_half_gradient(server, tiny_model):
    import tinker

    def trained_tokens():
        return server.status()["usage"]["trained_tokens"]

    def begin_huge_batch():
        before, future = trained_tokens(), run.forward_backward(huge, "cross_entropy")
        wait_until(lambda: trained_tokens() > before)
        return future

    huge = data(9, SEQUENCES, LENGTH)
    with server.client() as service:
        run, twin = create(service, tiny_model), create(service, tiny_model)
        for each in (run, twin):
            train(each, 1)
            each.forward_backward(data(2), "cross_entropy").result()
        at_start, cancelled = trained_tokens(), begin_huge_batch()
        later = run.forward_backward(data(3), "cross_entropy")
        server.http.post("/api/v1/cancel_future", json={"request_id": f"{run.model_id}:4"}).raise_for_status()
        with pytest.raises(tinker.RequestFailedError, match="the request was cancelled"):
            cancelled.result()
        later.result(), run.optim_step(adam()).result(), train(twin, 3).result()
        same(probe(run), probe(twin))
        begin_huge_batch()
    assert trained_tokens() - at_start < SEQUENCES * (LENGTH - 1)

    sessions = server.http.get("/api/v1/runs", params={"finished": True}).json()["sessions"]
    device_s = {each["id"]: each["device_s"] for session in sessions for each in session["runs"]}
    assert device_s[run.model_id] > 0 and device_s[twin.model_id] > 0
