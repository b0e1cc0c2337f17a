"""The two VM backends. They differ in the display, and in that a full VM can boot a user's disk."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from dsec_nodeagent.keeper.backend import Host
from dsec_nodeagent.vm import drives, template, workshop
from dsec_nodeagent.vm.hardware import DiskFile, Files, Shape
from dsec_nodeagent.vm.machine import Machine
from dsec_nodeagent.vm.origins import ForGrader, Saved
from dsec_nodeagent.vm.own_disk import DiskRunner
from dsec_nodeagent.vm.remote import Crashed
from dsec_nodeagent.vm.runner import VmRunner
from dsec_schemas.errors import InfrastructureError, InvalidRequest
from dsec_schemas.events import Assigned


class MicroVms:
    display = False

    def __init__(self, host: Host) -> None:
        self._host, self._workshop = host, workshop.of(host)

    async def create(self, sandbox_id: str, order: Assigned, lose: Callable[[str], None]) -> VmRunner:
        given: Saved | ForGrader | None = self._host.origin(order)
        origin = given if isinstance(given, Saved) else None
        await self._workshop.open()
        with contextlib.ExitStack() as closing:
            if origin:
                shape, files = await asyncio.to_thread(self._inherit, closing, origin)
            else:
                shape, files = await asyncio.to_thread(self._equip, closing, order)
            if isinstance(given, ForGrader):
                files.disks[1] = await asyncio.to_thread(self._overlay, closing, given.disk)
            machine = await self._workshop.machine(sandbox_id, order.project, order.spec, shape, files, closing)
        runner: VmRunner | None = None
        try:
            await self._start(machine, origin)
            if files.own_disk:
                runner = DiskRunner(self._host, machine, order, lose, origin, self._workshop.settings.agent_timeout)
            else:
                runner = VmRunner(self._host, machine, order, lose, origin)
            if origin and not origin.moved:
                await runner.leave_parent()
            elif not origin and not files.own_disk:
                await runner.set_up()
        except BaseException as error:
            await (runner or machine).destroy()
            if isinstance(error, Crashed):
                raise InfrastructureError(f"the guest did not start: {error}\n{machine.console[-2000:]}") from None
            raise
        return runner

    def _equip(self, closing: contextlib.ExitStack, order: Assigned) -> tuple[Shape, Files]:
        settings, shop, spec = self._host.settings, self._workshop, order.spec
        chain, layers = drives.of_root(closing, settings, order.root.layers)
        if chain:
            if not self.display:
                raise InvalidRequest(f'{spec.image} is a disk, which only backend="vm" can boot')
            if spec.protect or spec.entrypoint:
                raise InvalidRequest("protect and entrypoint are not for a VM that boots its own disk")
            disk = drives.overlaid(closing, settings.node_dir, chain)
            return Shape.for_disk(spec, kvm=shop.kvm), Files(shop.payload, [disk], image_depth=len(chain))
        shape = Shape.for_image(spec, [os.fstat(fd).st_size for fd in layers], display=self.display, kvm=shop.kvm)
        disks = [
            [
                DiskFile(
                    fd := drives.writable(closing, self._host.runtime.disks.image(size)), "raw", os.fstat(fd).st_size
                )
            ]
            for size in (spec.disk, 2 * spec.disk)  # the second holds the baseline, and the next while that is made
        ]
        return shape, Files(shop.payload, disks, layers, shop.settings.dax)

    def _inherit(self, closing: contextlib.ExitStack, origin: Saved) -> tuple[Shape, Files]:
        disks = [(drives.shared if origin.moved else self._overlay)(closing, chain) for chain in origin.files.disks]
        return origin.shape, drives.with_disks(closing, origin.files, disks)

    def _overlay(self, closing: contextlib.ExitStack, chain: list[DiskFile]) -> list[DiskFile]:
        return drives.overlaid(closing, self._host.settings.node_dir, drives.shared(closing, chain))

    async def _start(self, machine: Machine, origin: Saved | None) -> None:
        if origin:
            machine.keep_template(origin.dump)
            await machine.start(dump=origin.dump, run=not origin.moved)
            if origin.moved:  # that was a trial: it stays saved until the original is gone
                await machine.stop()
        elif machine.files.own_disk:
            await machine.start()
        elif self._workshop.settings.templates:
            async with self._workshop.template(machine.shape) as saved:
                machine.keep_template(saved)
                await machine.start(dump=saved)
        else:
            await machine.start(boot=self._workshop.boot)
            await template.await_boot(machine)


class FullVms(MicroVms):
    display = True
