"""Why a model or an adapter did not load: from its engine's process to the words that a caller gets."""

import asyncio
import os
from pathlib import Path

import pytest

from tokenport_server.backends.process import ProcessBackend
from tokenport_server.catalog.load_failure import load_failure
from tokenport_server.engine.messages import Vocabulary
from tokenport_server.errors import MemoryShortage, Reason, RequestError, StartupError
from tokenport_server.options import EngineOptions


@pytest.mark.parametrize(
    ("cause", "told"),
    [
        ("/srv/Zoë's models/a b/x.gguf is cut short. Download it.", ".../x.gguf is cut short. Download it."),
        (
            "The weights in /srv/m cannot be loaded: No file /srv/m/2.bin.",
            "The weights in .../m cannot be loaded: No file .../2.bin.",
        ),
        ("The weights in /srv/m and /srv/n differ.", "The weights in .../m and .../n differ."),
        ("'../my models/m' is not a hub id such as org/name.", "'.../m' is not a hub id such as org/name."),
        (r"'C:\\Users\\A B\\m' or D:\Models (old)\n", "'.../m' or .../n"),
        ("The server at http://me:word@10.1.2.3:80 is down.", "The server at .../ is down."),
        ("Name org/name:file.gguf or modelscope://org/name.", "Name org/name:file.gguf or modelscope://org/name."),
    ],
)
def test_a_caller_is_told_the_cause_without_the_servers_folders(cause, told):
    assert str(load_failure("m", StartupError(cause))) == f"The model 'm' could not be loaded. {told}"


def test_a_bugs_own_words_reach_no_caller():
    assert "secret" not in str(load_failure("m", KeyError("secret")))


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "backends" / "stand_in"), prepend=os.pathsep)

    async def start(behaviour):
        backend = ProcessBackend(EngineOptions(path=behaviour))
        await backend.start()
        try:
            await backend.ready(Vocabulary(8))
        except BaseException:
            await backend.close()
            raise
        return backend

    return start


@pytest.mark.parametrize(
    ("behaviour", "kind"), [("too large", MemoryShortage), ("refuses", StartupError), ("exits", StartupError)]
)
def test_a_shortage_of_memory_keeps_its_type_on_the_way_from_the_engine(start, behaviour, kind):
    with pytest.raises(StartupError) as caught:
        asyncio.run(start(behaviour))
    assert type(caught.value) is kind


def test_an_engines_death_is_not_held_against_the_adapter_that_it_was_to_load(start):
    async def scenario():
        backend = await start("counts")  # which never answers about an adapter
        waiting = asyncio.create_task(backend.load_adapter("one"))
        await asyncio.sleep(0)
        await backend.close()
        return await asyncio.gather(waiting, backend.load_adapter("another"), return_exceptions=True)

    assert [(type(error), error.reason) for error in asyncio.run(scenario())] == [
        (RequestError, Reason.UNAVAILABLE)
    ] * 2
