import uuid
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from tests.sdk.steps import assert_same, chosen, logprobs, sampler_logprobs, train, with_adapter
from tests.server import wait_until
from tests.tiny import CONTEXT_LENGTH

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:RestClient.* is experimental")]


def paths(listing):
    return [checkpoint.tinker_path for checkpoint in listing.result().checkpoints]


def test_capabilities(rest, model_name):
    [model] = rest.get_server_capabilities().result().supported_models
    assert (model.model_name, model.max_context_length, model.trainable) == (model_name, CONTEXT_LENGTH, True)


def test_a_session_with_its_runs_and_samplers_is_listed_and_paged(server, rest, model_name):
    project = uuid.uuid4().hex
    with server.client(project_id=project, display_name="Paging", user_metadata={"by": "ada"}) as service:
        runs = [service.create_lora_training_client(model_name, 2, user_metadata={"n": n}).result() for n in range(3)]
        path = runs[0].save_weights_for_sampler("s").result().path
        service.create_sampling_client(path).result()
        session_id = service.holder.get_session_id()

    page = rest.list_training_runs(limit=2, offset=1, project_id=project).result()
    assert [run.training_run_id for run in page.training_runs] == [runs[1].model_id, runs[0].model_id]
    assert (page.cursor.limit, page.cursor.offset, page.cursor.total_count) == (2, 1, 3)
    first = rest.get_training_run_by_tinker_path(path).result()
    assert first == rest.get_training_run(runs[0].model_id, "accessible").result() == page.training_runs[1]
    assert (first.base_model, first.lora_rank, first.user_metadata) == (model_name, 2, {"n": "0"})
    assert (first.last_checkpoint, first.last_sampler_checkpoint.tinker_path) == (None, path)

    assert rest.list_sessions(limit=1).result().sessions == [session_id]
    session = rest.get_session(session_id).result()
    assert session.training_run_ids == [run.model_id for run in runs]
    assert (session.display_name, session.user_metadata) == ("Paging", {"by": "ada"})
    assert rest.get_sampler(session.sampler_ids[0]).result().model_path == path
    rest.assign_session_project(session_id, "elsewhere").result()
    assert rest.list_training_runs(project_id=project).result().training_runs == []


def test_checkpoints_are_listed_published_and_deleted(rest, new_run):
    import tinker

    run = new_run(train_unembed=False)
    saved = [
        run.save_state("step 1: é", user_metadata={"epoch": "1"}).result().path,
        run.save_weights_for_sampler("b").result().path,
        run.save_weights_external("c").result().path,
    ]
    listed = rest.list_checkpoints(run.model_id).result().checkpoints
    assert [each.tinker_path for each in listed] == saved[::-1]
    assert [each.checkpoint_type for each in listed] == ["external", "sampler", "training"]
    assert listed[2].user_metadata == {"epoch": "1"}
    assert listed[2].size_bytes > 2 * listed[1].size_bytes > 0
    assert paths(rest.list_user_checkpoints(limit=1, offset=1)) == [saved[1]]
    info = rest.get_weights_info_by_tinker_path(saved[0]).result()
    assert (info.lora_rank, info.train_attn, info.train_unembed) == (4, True, False)

    rest.publish_checkpoint_from_tinker_path(saved[0]).result()
    assert rest.get_training_run(run.model_id).result().last_checkpoint.public
    rest.unpublish_checkpoint_from_tinker_path(saved[0]).result()
    assert not rest.get_training_run(run.model_id).result().last_checkpoint.public

    rest.delete_checkpoint_from_tinker_path(saved[0]).result()
    rest.delete_checkpoint(run.model_id, listed[0].checkpoint_id).result()
    assert paths(rest.list_checkpoints(run.model_id)) == [saved[1]]
    with pytest.raises(tinker.NotFoundError, match="no checkpoint"):
        rest.get_weights_info_by_tinker_path(saved[0]).result()


def test_a_checkpoint_expires_unless_its_ttl_is_removed(rest, new_run):
    run = new_run()
    kept, brief = (run.save_state(name, ttl_seconds=3600).result().path for name in ("kept", "brief"))
    expiry = rest.get_training_run(run.model_id).result().last_checkpoint.expires_at
    assert timedelta(minutes=50) < expiry - datetime.now(UTC) <= timedelta(hours=1)
    rest.set_checkpoint_ttl_from_tinker_path(kept, None).result()
    rest.set_checkpoint_ttl_from_tinker_path(brief, 1).result()
    wait_until(lambda: paths(rest.list_checkpoints(run.model_id)) == [kept])
    assert rest.get_training_run(run.model_id).result().last_checkpoint.expires_at is None


def test_a_copy_outlives_its_source(rest, service, new_run):
    run, project = new_run(), uuid.uuid4().hex
    train(run)
    source = run.save_state("s").result().path
    copy = rest.copy_weights(source, project).result()
    rest.delete_checkpoint_from_tinker_path(source).result()
    [holder] = rest.list_training_runs(project_id=project).result().training_runs
    assert holder.last_checkpoint.tinker_path == copy
    assert_same(sampler_logprobs(service.create_sampling_client(copy).result()), logprobs(run))
    assert_same(train(service.create_training_client_from_state_with_optimizer(copy).result(), 2), train(run, 2))


def test_external_weights_download_without_a_key_and_load_in_peft(rest, new_run, tiny_model, tmp_path):
    run = new_run()
    train(run)
    links = rest.get_external_weights_urls(run.save_weights_external("out").result().path).result()
    assert links.expires > datetime.now(UTC) + timedelta(minutes=50)
    for name, url in links.urls.items():
        (tmp_path / name).write_bytes(httpx.get(url, trust_env=False).raise_for_status().content)
    assert_same(chosen(with_adapter(tiny_model, tmp_path)), logprobs(run))


def test_search_filters_and_pages(server, rest, model_name):
    from tinker import types

    mark = {"mark": uuid.uuid4().hex}
    with server.client(display_name="Big Sweep", user_metadata=mark) as service:
        run = service.create_lora_training_client(model_name, 2).result()
        saved = [run.save_state(f"s{n}", user_metadata=mark).result().path for n in range(3)]
        sampler_path = run.save_weights_for_sampler("s", user_metadata=mark).result().path

    def checkpoints(**query):
        return rest.search_checkpoints(types.CheckpointSearchRequest(user_metadata=mark, **query))

    def sessions(**query):
        return rest.search_sessions(types.SessionSearchRequest(user_metadata=mark, **query)).result().sessions

    first = checkpoints(checkpoint_type="training", limit=2)
    second = checkpoints(checkpoint_type="training", limit=2, cursor=first.result().next_cursor)
    assert (paths(first) + paths(second), second.result().next_cursor) == (saved[::-1], None)
    assert paths(checkpoints(checkpoint_type="sampler", base_models=[model_name])) == [sampler_path]
    assert paths(checkpoints(base_models=[])) == paths(checkpoints(project_ids=["other"])) == []

    [found] = sessions(display_name="sweep big", statuses=[{"type": "client_finished", "reasons": ["success"]}])
    assert (found.checkpoints_count, found.status.reason.type) == (4, "success")
    assert sessions(session_id=found.session_id) == [found]
    assert sessions(display_name="small") == sessions(statuses=[{"type": "active"}]) == []


def test_what_belongs_to_the_hosted_service_says_so(rest, server):
    import tinker

    admin = tinker.AdminClient(base_url=server.url, api_key=server.key)
    for future in (
        rest.export_session_trace("any"),
        admin.get_audit_log(),
    ):
        with pytest.raises(tinker.NotFoundError, match="is not supported"):
            future.result()
    with pytest.raises(RuntimeError, match="requires JWT"):
        rest.whoami().result()
