"""Where a row is measured."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hsastream import Device
from hsastream.backends import report
from hsastream.bench.result import Result, model_of
from hsastream.runtime import loops


class Origin(NamedTuple):
    device: str
    driver: str
    compiler: str

    @classmethod
    async def of(cls, device: Device) -> "Origin":
        versions = await loops.current().run_in_thread(partial(report.versions, device.backend))
        return cls(model_of(device.name, device.arch), *versions)

    def stamp(self, row: Result) -> Result:
        return replace(row, device=self.device, driver=self.driver, compiler=self.compiler)
