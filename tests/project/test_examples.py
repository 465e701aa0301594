"""The programs in `examples/`."""

import asyncio
import importlib
import os
import socket
import subprocess
import sys

import pytest

import hsastream as hs
from hsastream import cli
from tests import vgpu
from tests.conftest import require
from tests.kit import ROOT, run_script
from tests.optional import needs

PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
EXPECTED = {
    "channel_worker.py": "[worker] 27 reaches 1 in 111 steps",
    "chunked_pipeline.py": "8 chunks match NumPy",
    "deadline_server.py": "request 1: too slow\nrequest 2: 55\n",
    "graph_replay.py": "200 steps in 4 launches, heat kept: True",
    "pipeline.py": "64 answers match NumPy, and 0 were late",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_example(backend, name):
    script = f"import runpy; runpy.run_path('examples/{name}', run_name='__main__')"
    assert EXPECTED[name] in run_script(backend, script).stdout


def test_the_aiohttp_example(backend):
    if os.environ.get("CI") != "true":
        pytest.importorskip("aiohttp", reason="`make interop` installs aiohttp")
    script = "import runpy; runpy.run_path('examples/aiohttp_server.py', run_name='__main__')"
    assert run_script(backend, script).stdout.splitlines() == [
        "100: 200 5050",
        "1000000000000?deadline=0.2: 504 too slow",
        "10: 200 55",
        "ten: 400 not a number",
        "afterwards: 200 6",
    ]


def test_the_sweep_example(backend, capsys):
    assert cli.main(["bench", f"--device={backend}", str(ROOT / "examples/sweep_saxpy.py")]) == 0
    assert "GB/s" in capsys.readouterr().out


@pytest.fixture
def server():
    needs("torch"), needs("aiohttp")
    return importlib.import_module("examples.decode_server")


# PyTorch has no tensors on the virtual GPU.
@pytest.fixture(params=["cpu", "cuda"] if vgpu.active() else ["cpu", "hsa", "cuda"])
def torch_backend(request):
    require(request.param)
    if not needs("torch").cuda.is_available() and request.param != "cpu":
        pytest.skip("this PyTorch sees no GPU")
    return request.param


def test_the_training_example(torch_backend):
    place = "cpu" if torch_backend == "cpu" else "cuda"
    script = f"from examples import training; training.main({place!r})"
    assert "matches PyTorch's own: True" in run_script(torch_backend, script).stdout


def plain_torch_answer(model, prompt, count):
    """With no cache and no batch: the whole sequence is worked out again for each token."""
    torch, sizes, tokens = needs("torch"), model.sizes, list(prompt)
    functional = torch.nn.functional

    def norm(x):
        return functional.rms_norm(x, [sizes.width], eps=1e-6)

    for _ in range(count):
        x = model.words[tokens] + model.places[: len(tokens)]
        for i in range(sizes.layers):
            qkv = (norm(x) @ model.to_qkv[i]).view(len(x), 3, -1, sizes.head).permute(1, 2, 0, 3)
            attended = functional.scaled_dot_product_attention(*qkv, is_causal=True)
            x = x + attended.transpose(0, 1).flatten(1) @ model.to_out[i]
            gate, value = (norm(x) @ model.up[i]).chunk(2, dim=1)
            x = x + (functional.silu(gate) * value) @ model.down[i]
        tokens.append(int((norm(x) @ model.to_logits)[-1].argmax()))
    return tokens[len(prompt) :]


def serve(server, backend, clients, wrap=lambda decoder: decoder):
    async def main():
        async with (
            hs.open_device(backend) as device,
            server.open_decoder(device, server.TINY) as decoder,
            server.serving(batcher := server.Batcher(wrap(decoder), server.TINY)) as session,
        ):
            return await clients(session, batcher)

    return asyncio.run(main())


def test_the_decode_server_gives_the_tokens_of_plain_torch(server, torch_backend):
    questions, model = server.make_questions(server.TINY, 64), server.Model(server.TINY, "cpu")
    questions[0] = {"prompt": [3], "count": server.TINY.context - 1}
    questions[1] = {"prompt": [3], "count": 1}
    answers = serve(server, torch_backend, lambda session, _: server.ask_all(session, questions))
    assert answers == [plain_torch_answer(model, **question) for question in questions]
    assert len({token for answer in answers for token in answer}) > 10


def test_the_decode_server_outlives_deadlines_disconnects_and_bad_requests(server, torch_backend):
    question, started, gate = {"prompt": [1, 2], "count": 9}, asyncio.Event(), asyncio.Event()
    bad = [[], {}, {"prompt": [50]}, {"prompt": [-1]}, {"prompt": []}, {"count": 23}]
    bad += [{"count": 0}, {"count": 1.5}, {"deadline": "soon"}]

    class Gated:
        def __init__(self, decoder):
            self.decoder = decoder

        async def start(self, inputs):
            started.set()
            await gate.wait()
            return await self.decoder.start(inputs)

    async def clients(session, batcher):
        leaving = asyncio.create_task(server.ask(session, question))
        await started.wait()
        abandoned, noticed = batcher.slots[0], asyncio.Event()
        abandoned.answer.add_done_callback(lambda _: noticed.set())
        leaving.cancel()
        await noticed.wait()
        assert await server.ask(session, question | {"deadline": 0.001}) == "too slow"
        for each in bad:
            assert (await server.ask(session, each and question | each)).startswith("bad request")
        (late,) = batcher.waiting
        gate.set()
        answer = await server.ask(session, question)
        assert (abandoned.position, late.position) == (1, 0)
        return answer

    expected = plain_torch_answer(server.Model(server.TINY, "cpu"), **question)
    assert serve(server, torch_backend, clients, Gated) == expected


def test_the_decode_server_runs_as_a_program(server, torch_backend):
    script = (
        "import runpy, sys; sys.argv[1:] = ['--tiny']; "
        "runpy.run_path('examples/decode_server.py', run_name='__main__')"
    )
    lines = run_script(torch_backend, script).stdout.splitlines()
    assert lines[::2] == ["with no time: too slow", "the same tokens alone and in a batch: True"]


def test_the_torchrun_example(torch_backend):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    env = {"HSASTREAM_DEVICE": torch_backend, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": PATH}
    output = subprocess.check_output(
        [*command, "examples/torchrun_all_reduce.py"],
        cwd=ROOT,
        env=os.environ | env,
        text=True,
        timeout=100,
    )
    assert sorted(line.partition(" on ")[0] for line in output.splitlines()) == [
        f"rank {rank} of 2 reached the mean" for rank in range(2)
    ]


def test_every_example_is_run():
    elsewhere = {"aiohttp_server.py", "sweep_saxpy.py", "mpi_tiles.py"}  # the last in test_mpi.py
    elsewhere |= {"decode_server.py", "torchrun_all_reduce.py", "training.py"}
    assert {path.name for path in (ROOT / "examples").glob("*.py")} == {*EXPECTED, *elsewhere}
