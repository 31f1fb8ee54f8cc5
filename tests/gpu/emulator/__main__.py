"""Run the cases whose names contain one of the arguments, or all of them. `quick` chooses a few of each kind."""

import os
import sys
import time
import traceback
import warnings

os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it on import

from optim_hparams.backends import choice
from tests.gpu.emulator import driver
from tests.gpu.emulator.cases import CASES, QUICK


def main(words: list[str]) -> int:
    names = [name for name in CASES if any(name in QUICK if word == "quick" else word in name for word in words)]
    failing = []
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", ".* is not used on ")  # a kernel has failed the check before its first use
    with driver.installed():
        for name in names:
            driver.faults.clear()
            choice._warned.clear()
            began = time.process_time()
            try:
                outcome = CASES[name]()
                assert not driver.faults, driver.faults[0]
            except Exception:
                outcome = f"FAILS\n{traceback.format_exc(-3)}"
                failing.append(name)
            print(f"{name}: {outcome} ({time.process_time() - began:.0f} s)", flush=True)
    print(f"{len(names) - len(failing)} of {len(names)} hold; failing: {failing}")
    return int(bool(failing) or not names)


sys.exit(main(sys.argv[1:] or [""]))
