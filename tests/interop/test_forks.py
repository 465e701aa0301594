"""Host buffers in a forked child, from which drivers keep their pinned memory."""

from tests.kit import run_script

FORKS = """
    import os, traceback, warnings, pytest

    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads

    def in_child(check):
        if not (child := os.fork()):
            try:
                check()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0

    async def main():
        async with open_kit(BACKEND) as kit:
            values = [np.arange(size, dtype=np.int32) + size for size in (3, 5, 7, 300_000)]
            buffers = [await kit.device.upload(each, "host") for each in values]
            for buffer in buffers:
                await buffer.wait_idle()
            unseen, viewed, shared, large = buffers
            views = [np.asarray(viewed), np.from_dlpack(shared), np.asarray(large[200_000:])]

            def check_views():
                for view, expected in zip(views, values[1:]):
                    assert (view == expected[-view.size :]).all()

            def child():
                check_views()
                in_child(check_views)
                assert (np.asarray(large) == values[-1]).all()
                for view in views:
                    view[:] = 0
                with pytest.raises(RuntimeError, match="fork"):
                    np.asarray(unseen)
                with pytest.raises(RuntimeError, match="fork"):
                    viewed.__dlpack__()

            in_child(child)
            check_views()
        in_child(check_views)

    trio.run(main)
"""


def test_a_child_has_its_own_copy_of_what_was_viewed_and_is_refused_the_rest(backend):
    run_script(backend, FORKS.replace("BACKEND", repr(backend)))
