import sys

from .errors import TrainError
from .options import parse_options
from .prompts import read_prompts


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
    sys.exit(main())
