"""`tflrun devices`."""

from tflrun.backends import acl_cl
from tflrun.backends.base import Settings
from tflrun.backends.table import BackendTable
from tflrun.cli.options import Json
from tflrun.cli.terminal import complain, emit_json, say, table
from tflrun.cli.units import amount

EXAMPLES = """
tflrun devices
tflrun model.tflite --input x.npy --device 1
"""


def command(as_json: Json = False) -> None:
    """List the OpenCL devices, best first, and the CPU."""
    devices = acl_cl.list_devices()
    cpu = BackendTable("cpu", {}, Settings(), strict=False).open("cpu")
    cpu_name = None if isinstance(cpu, str) else cpu.device_name
    advice = None if devices else acl_cl.INSTALL_ADVICE
    if fault := acl_cl.fault_hiding_devices(devices):
        complain(fault, "note")
    if as_json:
        emit_json({"acl_cl": devices, "cpu": cpu_name, "advice": advice, "fault": fault})
        if advice:
            complain(f"there is no OpenCL device. {advice}", "note")
        return
    say("acl_cl", "bold")
    if devices:
        rows = [
            (
                d.index,
                d.name,
                d.kind,
                d.compute_units,
                amount(d.memory_bytes, "B"),
                d.platform,
                d.driver,
            )
            for d in devices
        ]
        header = ("#", "device", "kind", "units", "memory", "platform", "driver")
        table(rows, header, right=[0, 3, 4], indent=2)
    else:
        table([[f"There is no OpenCL device, so models run on the CPU. {advice}"]], indent=2)
    say("cpu", "bold")
    table([[cpu_name or f"Not available: {cpu}"]], indent=2)
