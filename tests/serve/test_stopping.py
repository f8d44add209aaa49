"""Ctrl-C lands on the model's thread at any point, and every client must still be told."""

import asyncio
import json

import pytest

from effort.runtime.engine import Engine, Settings
from effort.serve.apis.completions import TextExchange
from effort.serve.jobs import Dispatcher, Job
from effort.serve.service import Service


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("owner", "method", "status"),
    [(Engine, "add", 503), (Engine, "step", 503), (Job, "end", 503), (Job, "_wake", None)],
)
def test_a_request_is_ended_wherever_ctrl_c_finds_it(loaded, owner, method, status):
    engine = Engine(*loaded)
    service, dispatcher = Service("tiny", engine, Settings(1, 8), {}), Dispatcher(engine)
    exchange = TextExchange(service, json.dumps({"prompt": "a", "max_tokens": 1}).encode())

    async def interrupted():
        job = Job(exchange.name, exchange.completion, stream=False)
        dispatcher.add(job)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, method, interrupt)
            for _ in range(10):
                dispatcher.step(0)
        dispatcher.close()
        await asyncio.sleep(0)
        return job

    job = asyncio.run(interrupted())
    assert job.done and job.news.is_set()
    assert (job.error and job.error.status) == status
