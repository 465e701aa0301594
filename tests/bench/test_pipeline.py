"""The pipeline's race: each form gives NumPy's answers, and a wrong answer is no result."""

from dataclasses import replace

import pytest

from hsastream.bench.frames import make_frames
from hsastream.bench.heats import Heat
from hsastream.bench.pipeline import Pipeline
from hsastream.bench.traffic import Load, Round


@pytest.mark.parametrize(("lengths", "forms"), [([300, 300], 3), ([700, 1, 256], 2)])
async def test_each_form_agrees_with_numpy(device, lengths, forms):
    contenders = (await Pipeline.make(device)).contenders(Load(make_frames(lengths), 3, 0))
    report = await Heat("race", contenders, 1).run(device, 1)
    assert [(row.error, len(row.samples)) for row in report] == [(None, 1)] * forms


async def test_a_wrong_answer_is_a_row_with_its_error(device):
    first, second = make_frames([64, 64])
    load = Load([first, replace(second, answer=first.answer)], 2, 0)
    report = await Heat("race", (await Pipeline.make(device)).contenders(load), 1).run(device, 1)
    assert [row.error for row in report] == ["ValueError: 1 of 2 answers differ from NumPy's"] * 3


def test_a_client_never_sends_the_same_frame_twice_running():
    frames = make_frames([8] * 3)
    sent = Round(Load(frames, 1, float("inf")), 0).frames(1)
    assert [next(sent).answer for _ in range(4)] == [frames[i].answer for i in (1, 2, 0, 1)]
