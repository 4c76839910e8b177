import io
import sys
from typing import Any

from .errors import TrainError
from .options import parse_options
from .prompts import read_prompts


class Log(io.FileIO):
    """Standard error that drops a failed write: a closed pipe must not end hours of training."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def main() -> int:
    try:
        options = parse_options()
        prompts = read_prompts(options.prompts) if options.prompts else None
        try:
            from .run import run
        except ModuleNotFoundError as error:
            raise TrainError(f'training needs {error.name}; run pip install ".[train]"') from error
        run(options, prompts)
    except (TrainError, OSError) as error:
        print(f"forerun: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("forerun: interrupted; the same command resumes", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.stderr = io.TextIOWrapper(Log(2, "w", closefd=False), errors="backslashreplace", line_buffering=True)
    sys.exit(main())
