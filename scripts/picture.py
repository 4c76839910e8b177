"""Draws the README's picture from two real runs: python scripts/picture.py > docs/passes.svg"""

from html import escape

from forerun import LLM, RequestOutputKind, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = "What is a binary search? Answer in two sentences."
WIDTH, LETTER, LINE, MARGIN = 900, 8.4, 32, 16
PLAIN, DRAFTED = "#1f2328", "#1a7f37"


def passes(llm: LLM, draft_tokens: int | None) -> list[list[str]]:
    """The tokens that each pass of the model gave."""
    params = SamplingParams(temperature=0, max_tokens=80, output_kind=RequestOutputKind.DELTA)
    params.draft_tokens = draft_tokens
    stream = llm.stream_chat([{"role": "user", "content": QUESTION}], params)
    return [[llm.detokenize([token]) for token in output.outputs[0].token_ids] for output in stream]


def draw(title: str, boxes: list[list[str]], top: float) -> tuple[list[str], float]:
    parts = [f'<text x="{MARGIN}" y="{top}" font-family="sans-serif" font-weight="bold">{title}</text>']
    x, y = float(MARGIN), top + 12
    for box in boxes:
        tokens = [token.replace("\n", "↵").replace("<|im_end|>", "∎") for token in box]
        tokens[0] = tokens[0].strip() or "·"
        length = len("".join(tokens)) * LETTER
        if x + length + 10 > WIDTH - MARGIN:
            x, y = MARGIN, y + LINE
        drafted, own = escape("".join(tokens[:-1])), escape(tokens[-1])
        parts.append(
            f'<rect x="{x:.0f}" y="{y}" width="{length + 10:.0f}" height="26" rx="5" fill="#f6f8fa" '
            f'stroke="#8c959f"/><text x="{x + 5:.0f}" y="{y + 18}" xml:space="preserve">'
            f'<tspan fill="{DRAFTED}" font-weight="bold">{drafted}</tspan>{own}</text>'
        )
        x += length + 15
    return parts, y + LINE + 26


def main() -> None:
    llm = LLM(MODEL)
    plain, fast = passes(llm, 0), passes(llm, None)
    if sum(plain, []) != sum(fast, []):
        raise SystemExit("the two answers differ")
    first, y = draw(f"Plain decoding: {len(plain)} passes of the model", plain, 28)
    second, y = draw(f"Forerun: the same tokens in {len(fast)} passes. Green ones were drafted.", fast, y)
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y - 16}" fill="{PLAIN}"')
    print('font-family="monospace" font-size="14"><rect width="100%" height="100%" rx="8" fill="white"/>')
    print(*first, *second, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
