"""Plans for a machine that is described, not probed."""

from firstlight.hardware import Cpu
from firstlight.settings import Settings
from firstlight.startup import prepare

MIB = 2**20


def start(folder, free=4096 * MIB, total=8192 * MIB, **options):
    return prepare(Settings.read({"model": folder, **options}), Cpu(("scalar",), 2, total, free))
