"""A `device` fixture for other projects' tests. pytest finds it once hsastream is installed."""

import inspect
from argparse import BooleanOptionalAction
from collections.abc import AsyncIterator

import pytest

import hsastream as hs

_DEVICES = 'devices for the `device` fixture, such as "cpu,hsa:1", or "all" for one of each kind'
_CHECK = "look for bugs in kernels, as hs.open_device(check=True) does"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hsastream")
    group.addoption("--hs-device", metavar="NAMES", help=_DEVICES)
    group.addoption("--hs-check", action=BooleanOptionalAction, help=_CHECK)
    parser.addini("hs_device", _DEVICES)
    parser.addini("hs_check", _CHECK, type="bool", default=None)


def _device_names(config: pytest.Config) -> list[str]:
    names: list[str] = (
        (config.getoption("hs_device") or config.getini("hs_device")).replace(",", " ").split()
    )
    return list(dict.fromkeys(each.backend for each in hs.devices())) if names == ["all"] else names


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "hs_device_name" in metafunc.fixturenames and (names := _device_names(metafunc.config)):
        metafunc.parametrize("hs_device_name", names)


def pytest_itemcollected(item: pytest.Item) -> None:
    """An async test that uses our fixture runs under trio, unless it has chosen another loop."""
    if (
        isinstance(item, pytest.Function)
        and "hs_device_name" in item.fixturenames
        and inspect.iscoroutinefunction(item.obj)
        and item.config.pluginmanager.hasplugin("trio")
        and not any(item.get_closest_marker(name) for name in ("asyncio", "anyio"))
    ):
        item.add_marker("trio")


@pytest.fixture
def hs_device_name() -> str | None:
    """The name of the device that `device` opens, or None for the default one."""
    return None


@pytest.fixture
async def device(
    hs_device_name: str | None, pytestconfig: pytest.Config
) -> AsyncIterator[hs.Device]:
    """An open hsastream device. A test runs once on each of those named by --hs-device."""
    check = pytestconfig.getoption("hs_check")
    if check is None:
        check = pytestconfig.getini("hs_check")
    async with hs.open_device(hs_device_name, check=check) as opened:
        yield opened
