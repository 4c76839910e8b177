"""Runs the native `forerun` command, which ships inside this package."""

import os
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    from . import _core

    command = Path(_core.__file__).with_name("forerun")
    # `forerun train` starts python3, which must be this one.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    os.execv(command, [str(command), *sys.argv[1:]])


if __name__ == "__main__":
    main()
