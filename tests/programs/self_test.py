"""The self-test, with a simulated board in place of torch's GPU: self_test.py BOARD"""

import sys
import threading

import simgpu
from scripted import tell

from itwin_profile.backends.selection import TorchDevice
from itwin_profile.cli.doctor.self_test import run_self_test
from itwin_profile.settings import Settings


class Load:
    def __init__(self, index):
        self._board = simgpu.boards()[index]
        self.device = TorchDevice(0, f"GPU-a{index}000000-5157-4e56-8000-00000000000{index}", None)
        self.synchronize = self._board.synchronize

    def launch(self, seconds):
        self._board.launch(seconds, 0.85 * self._board.limit_watts)

    def spin(self, seconds):
        self._board.work(seconds, 1.25 * self._board.card.idle_watts)


# On a thread, so that as under `doctor` no line of this script is on the stack.
checks = []
thread = threading.Thread(target=checks.extend, args=[run_self_test(Settings.resolve({}), Load(int(sys.argv[1])), 2)])
thread.start()
thread.join()
tell(checks=checks)
