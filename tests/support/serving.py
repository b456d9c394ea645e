"""A `serve` job whose rank is played by the test, behind the worker's own relay."""

from contextlib import contextmanager
from multiprocessing.connection import Connection

from tests.support.jobs import as_holder, start
from tests.support.servers import wait_until
from tuneyard.core.chats import ORDER, Answered, Begun, Piece
from tuneyard.core.jobs import transitions
from tuneyard.core.redis import keys
from tuneyard.core.runs import Advanced, Progress
from tuneyard.worker.attempts.relay import Relay


class PlayedRank:
    def __init__(self, store, server_id, line):
        self._store, self.id, self._line = store, server_id, line

    def hear(self):
        assert self._line.poll(30)
        return ORDER.validate_json(self._line.recv_bytes())

    def say(self, *replies):
        for reply in replies:
            self._line.send_bytes(reply.model_dump_json().encode())

    def begin(self, ask, *texts):
        self.say(Begun(id=ask.id), *(Piece(id=ask.id, text=text) for text in texts))

    def end(self, ask, finish_reason="stop", **more):
        self.say(Answered(id=ask.id, finish_reason=finish_reason, prompt_tokens=5, completion_tokens=2, **more))

    def answer(self, *texts, **ending):
        """The next chat, which is returned."""
        self.begin(ask := self.hear(), *texts)
        self.end(ask, **ending)
        return ask

    def enter(self, phase):
        as_holder(self._store, self.id, transitions.publish, advanced=Advanced(phase=phase, progress=Progress()))


@contextmanager
def playing_server(store, model, project="default"):
    """It waits for a chat to ask for one. The test ends the job."""
    server = wait_until(lambda: store.server_of(model, project))
    channel = keys.chats(server.id, start(store, server.id, seconds=3600))
    with Relay(store.channels, channel) as relay, Connection(relay.rank_end.dup().detach()) as line:
        yield PlayedRank(store, server.id, line)
