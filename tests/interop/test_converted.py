"""Bound work on a tensor that has since been given another dtype, as by `module.half()`."""

import pytest

import hsastream as hs
from tests.interop.test_tensor_rules import BOUND, FOUR, backend, ints, stream, writer

__all__ = ["backend", "ints", "stream"]


@pytest.mark.parametrize("way", BOUND)
async def test_bound_work_follows_a_tensor_that_gets_its_type_back(kit, stream, ints, way, caplog):
    write = await writer(kit, way, x := ints())
    old, x.data = x.detach(), x.data.half()
    for _ in range(2):
        if way == "placeholder":
            await write(stream)
        else:
            with pytest.raises(hs.ArgumentError, match="float16"):
                await write(stream)
    assert caplog.text.count("tensor_left_behind") == old[0] // 7 == (way == "placeholder")
    assert not x.any()
    x.data = x.data.int()
    await write(stream)
    assert x.tolist() == [7] * 4


@pytest.mark.parametrize("step", ["mix", "add"])
async def test_a_tensor_that_has_changed_type_feeds_no_live_memory(kit, stream, ints, step):
    x, out = hs.placeholder("x"), await kit.ints(4)
    steps = [kit["add"].bind(x, 1, 4, **FOUR)] * (step == "add")
    graph = kit.device.graph([*steps, kit["mix"].bind(out, x, 0, 4, **FOUR)])
    replay = graph.bind(x=(weights := ints()))
    weights.data = weights.data.half()
    with pytest.raises(hs.ArgumentError, match="float16"):
        await stream.launch(replay)
