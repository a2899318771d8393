import asyncio
from contextlib import asynccontextmanager

import numpy as np
import pytest

from engine.records.base import decode
from engine.records.errors import Failure, StartupError, UserError, WorkerLostError
from engine.records.sampling import Completion, Progress
from engine.records.training import Logprobs, Stepped
from engine.records.wire import LENGTH, Call, Cancel, Inspect, Ok, Reply, frame
from engine.runtime.processes.link import TcpLink

pytestmark = pytest.mark.anyio


class Peer:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def read(self):
        (length,) = LENGTH.unpack(await self.reader.readexactly(LENGTH.size))
        return await self.reader.readexactly(length)

    async def call(self):
        return decode(await self.read(), Call)

    def reply(self, call, outcome):
        self.writer.write(frame(Reply(call.id, outcome)))


@asynccontextmanager
async def connected():
    peers = asyncio.Queue()
    async with await asyncio.start_server(lambda *ends: peers.put_nowait(Peer(*ends)), "127.0.0.1", 0) as server:
        link = await TcpLink.connect(f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}", "secret")
        peer = await peers.get()
        try:
            assert await peer.read() == b"secret"
            yield link, peer
        finally:
            link.close("the test is over")
            peer.writer.close()


async def test_calls_are_pipelined_and_replies_find_them_in_any_order():
    async with connected() as (link, peer):
        pending = [link.send(Cancel(step)) for step in range(50)]
        calls = [await peer.call() for _ in pending]
        assert [call.command.call for call in calls] == list(range(50))
        for call in reversed(calls):
            peer.reply(call, Stepped(call.command.call, 0.0))
        assert [(await each.result()).step for each in pending] == list(range(50))


async def test_a_call_and_its_cancellation_carry_the_user():
    async with connected() as (link, peer):
        link.send(Inspect(), user="ada").cancel()
        assert [await peer.call(), await peer.call()] == [Call(0, Inspect(), "ada"), Call(1, Cancel(0), "ada")]


@pytest.mark.parametrize(("tokens", "piece_bytes"), [(3, 1), (1_000_000, 70_001)])
async def test_a_reply_may_arrive_in_any_pieces(tokens, piece_bytes):
    async with connected() as (link, peer):
        pending, values = link.send(Inspect()), np.arange(tokens, dtype=np.float32)
        data = frame(Reply((await peer.call()).id, Logprobs(values[:1], values[:1], values, 0.0)))
        for start in range(0, len(data), piece_bytes):
            link.data_received(data[start : start + piece_bytes])
        np.testing.assert_array_equal((await pending.result()).logprobs, values)


async def test_progress_comes_before_the_failure_that_a_cancel_causes():
    async with connected() as (link, peer):
        progress = []
        pending = link.send(Inspect(), progress.append)
        call = await peer.call()
        peer.reply(call, Progress(2, Completion(np.zeros(1), np.zeros(1), None)))
        pending.cancel()
        assert (await peer.call()).command == Cancel(call.id)
        peer.reply(call, Failure("user", "cancelled"))
        with pytest.raises(UserError, match="cancelled"):
            await pending.result()
        assert [each.index for each in progress] == [2]


async def test_a_waiter_that_gives_up_leaves_the_result_to_the_next():
    async with connected() as (link, peer):
        pending = link.send(Inspect())
        waiter = asyncio.create_task(pending.result())
        call = await peer.call()
        waiter.cancel()
        peer.reply(call, Ok())
        assert await pending.result() == Ok()


@pytest.mark.parametrize("closer", ["peer", "server"])
async def test_a_closed_connection_fails_earlier_and_later_calls(closer):
    async with connected() as (link, peer):
        earlier = link.send(Inspect())
        peer.writer.close() if closer == "peer" else link.close("it was closed")
        await link.closed()
        for pending in (earlier, link.send(Inspect())):
            with pytest.raises(WorkerLostError, match="closed"):
                await pending.result()


async def test_a_worker_that_no_longer_listens_is_a_failed_start():
    async with connected() as (link, _):
        pass
    with pytest.raises(StartupError, match=link.url):
        await TcpLink.connect(link.url, "secret")
