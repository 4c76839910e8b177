"""The Python package's engine, with the command as the oracle."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from conftest import ROOT
from forerun import (
    LLM,
    AsyncLLM,
    Drafts,
    Error,
    PromptTooLong,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    progress,
)
from parrot import CHAT_TOOLS, cue
from tiny_models import CONTEXT, VOCABULARY

GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=0)
SEEDED = replace(GREEDY, temperature=0.9, seed=5)
TEXTS = ["one two one two one", "naïve 😀", "x"]


@pytest.fixture(scope="module")
def llm(tiny, device):
    return LLM(tiny, device=device, max_num_seqs=4, threads=2, kv_cache_tokens=2048)


def own_logprobs(answer):
    return [scores[token].logprob for token, scores in zip(answer.token_ids, answer.logprobs, strict=True)]


def answers(outputs):
    return [output.outputs for output in outputs]


def test_answers_are_those_of_the_command(llm, forerun, tiny, device):
    settings = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 3, "max_tokens": 30}
    settings |= {
        "repetition_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": 0.1,
        "min_tokens": 4,
    }
    settings |= {"logit_bias": {7: 2.5}, "stop": ["e"], "stop_token_ids": [9]}
    messages = [{"role": "user", "content": "Hello"}]
    bodies = [{"prompt": TEXTS[1]}, {"prompt": [5, 6, 7]}, {"messages": messages}]
    expected = forerun.answers(
        tiny, [body | settings | {"top_logprobs": 3} for body in bodies], "--device", device
    )
    params = SamplingParams(**settings, logprobs=3)
    outputs = llm.generate([TEXTS[1], {"prompt_token_ids": [5, 6, 7]}], params) + llm.chat(messages, params)
    assert [output.prompt for output in outputs] == [TEXTS[1], None, "<s>user: Hello<end>assistant: "]
    assert len({output.request_id for output in outputs}) == 3
    for output, line in zip(outputs, expected, strict=True):
        [answer] = output.outputs
        assert output.finished and output.prompt_token_ids == line["prompt_token_ids"]
        assert (answer.text, answer.token_ids) == (line["text"], line["token_ids"])
        assert (answer.finish_reason, own_logprobs(answer)) == (line["finish_reason"], line["logprobs"])
        assert answer.cumulative_logprob == pytest.approx(sum(line["logprobs"]))
        assert output.metrics.rounds + output.metrics.accepted == len(answer.token_ids)
        for scores, top in zip(answer.logprobs, line["top_logprobs"], strict=True):
            ranked = [(scores[entry["token_id"]].rank, scores[entry["token_id"]].logprob) for entry in top]
            assert ranked == [(rank, entry["logprob"]) for rank, entry in enumerate(top, 1)]


def test_every_form_of_a_prompt(llm):
    ids = llm.tokenize("abc")
    assert llm.detokenize(ids) == "<s>abc"
    expected = answers(llm.generate("abc", GREEDY))
    for prompt in (ids, [ids], tuple(ids), np.array(ids), [np.array(ids)], {"prompt": "abc"}, iter(["abc"])):
        assert answers(llm.generate(prompt, GREEDY)) == expected
    assert llm.generate([]) == llm.chat([]) == []
    plain = llm.generate("abc")[0].outputs[0]
    assert len(plain.token_ids) <= 16 and plain.logprobs is plain.cumulative_logprob is None


def test_n_answers_have_consecutive_seeds_and_a_seed_of_the_engine_repeats(llm, tiny):
    [several] = llm.generate("abc", replace(SEEDED, n=3))
    alone = llm.generate(["abc"] * 3, [replace(SEEDED, seed=5 + i) for i in range(3)])
    assert several.outputs == [replace(output.outputs[0], index=i) for i, output in enumerate(alone)]
    first, second = (
        answers(LLM(tiny, seed=1).generate(["abc"] * 2, replace(SEEDED, seed=None))) for _ in range(2)
    )
    assert first == second and first[0] != first[1]


def test_stops_and_structured_outputs(llm):
    whole = llm.generate("abc", GREEDY)[0].outputs[0]
    stopped = llm.generate("abc", replace(GREEDY, stop_token_ids=whole.token_ids[:1]))[0].outputs[0]
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", whole.token_ids[0])
    digits = replace(SEEDED, structured_outputs=StructuredOutputsParams(regex="[0-9]{5}x[0-9]"), stop="x")
    answer = llm.generate("abc", digits)[0].outputs[0]
    assert re.fullmatch("[0-9]{5}", answer.text) and answer.stop_reason == "x"


def test_options_in_the_forms_of_vllm(tiny, tmp_path, caplog):
    (path := tmp_path / "chat.jinja").write_text(template := "<{{ messages[0].content }}>")
    config = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 4}
    for given in (path, str(path), template):
        llm = LLM(tiny, chat_template=given, speculative_config=config)
        [output] = llm.chat([{"role": "user", "content": "Hi"}], GREEDY)
        assert output.prompt == "<Hi>" and llm.drafter == "lookup"
        assert output.metrics.drafted <= 2 * output.metrics.rounds
    assert "prompt_lookup_max is ignored" in caplog.text
    (params := SamplingParams(stop=["a"])).clone().stop.append("b")
    assert params.clone() == SamplingParams(stop=["a"])


def test_tool_calls_are_taken_apart(parrot):
    params = SamplingParams(temperature=0, max_tokens=None)
    prose, calls = LLM(parrot).chat([cue("prose"), cue("hermes")], params, tools=CHAT_TOOLS)
    assert prose.outputs[0].message == {"role": "assistant", "content": prose.outputs[0].text}
    first = calls.outputs[0].message["tool_calls"][0]["function"]
    assert (first["name"], json.loads(first["arguments"])) == ("look", {"city": "Zürich"})


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_a_stream_adds_up_to_the_answers(llm, kind):
    params = replace(SEEDED, n=2, prompt_logprobs=0, output_kind=kind)
    expected = llm.generate(TEXTS, params)
    pieces = list(llm.stream(TEXTS, params))
    for whole in expected:
        own = [piece for piece in pieces if piece.prompt == whole.prompt]
        assert [piece.finished for piece in own] == [False] * (len(own) - 1) + [True]
        assert (len(own) == 1) == (kind is RequestOutputKind.FINAL_ONLY)
        later = None if kind is RequestOutputKind.DELTA else whole.prompt_logprobs
        assert [piece.prompt_logprobs for piece in own] == [whole.prompt_logprobs] + [later] * (len(own) - 1)
        for answer in whole.outputs:
            parts = [part for piece in own for part in piece.outputs if part.index == answer.index]
            if kind is RequestOutputKind.DELTA:
                assert "".join(part.text for part in parts) == answer.text
                assert [scores for part in parts for scores in part.logprobs] == answer.logprobs
            else:
                assert parts[-1] == answer and (len(parts) == 1 or len(parts[0].token_ids) < 24)
    messages = [{"role": "user", "content": "Hello"}]
    assert list(llm.stream_chat(messages, SEEDED))[-1].outputs == llm.chat(messages, SEEDED)[0].outputs


def test_threads_and_open_streams_share_the_engine(llm):
    prompts = [[i + 1] * (i + 1) for i in range(30)]
    expected = answers(llm.generate(prompts, SEEDED))
    stream = llm.stream(prompts[3], SEEDED)
    next(stream)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, SEEDED)[0].outputs, prompts)) == expected
    assert list(stream)[-1].outputs == expected[3]


def test_a_long_batch_does_not_hold_up_a_short_one(tiny):
    llm = LLM(tiny, max_num_seqs=2)
    long = llm.stream("abc", replace(GREEDY, n=100))
    next(long)
    llm.generate("abc", GREEDY)
    assert sum(answer.finished() for answer in next(long).outputs) < 10


def test_asyncio_streams_and_aborts(llm):
    engine = AsyncLLM(llm)

    async def last(text, name, stop_after=None):
        outputs = []
        async for output in engine.generate(text, SEEDED, name):
            outputs.append(output)
            if len(outputs) == stop_after:
                with pytest.raises(Error, match="still running"):
                    await anext(engine.generate(text, SEEDED, name))
                await engine.abort(name)
        return outputs[-1]

    async def main():
        return await asyncio.gather(*(last(text, text) for text in TEXTS), last("abc", "cut", 1))

    *whole, cut = asyncio.run(main())
    assert answers(whole) == answers(llm.generate(TEXTS, SEEDED))
    assert [output.request_id for output in whole] == TEXTS
    assert cut.finished and cut.outputs[0].finish_reason == "abort"


def test_calls_release_the_gil(llm):
    """With so long an interval, the other thread runs only where this one lets go of the GIL."""
    prepared = llm._engine.prepare(json.dumps({"prompt": [1] * 200, "ignore_eos": True}), True)
    submission, gate, ran = llm._engine.submit([(prepared, i) for i in range(50)]), threading.Lock(), []
    gate.acquire()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        threading.Thread(target=lambda: ran.append(gate.acquire())).start()
        gate.release()
        assert not ran
        for _ in range(2000):
            submission.wait()
            if ran:
                break
        assert ran
    finally:
        sys.setswitchinterval(interval)
        submission.close()


def test_ctrl_c_cancels_the_call_and_leaves_the_engine_usable(tiny):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    rounds = []

    def interrupt_once(text, most):
        rounds.append(len(text))
        if len(rounds) == 3:
            signal.raise_signal(signal.SIGINT)
        return []

    for llm, interrupt in (LLM(tiny, draft=interrupt_once), None), (LLM(tiny), signal.SIGINT):
        if interrupt:
            threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), interrupt]).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate("abc", replace(SEEDED, n=200_000, max_tokens=None))
        llm.update_weights({})  # refused if any request is left
        assert answers(llm.generate("abc", GREEDY)) == answers(LLM(tiny).generate("abc", GREEDY))


def test_a_long_batch_shows_progress(llm, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 1e6)
    llm.generate(TEXTS, GREEDY)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    llm.generate(TEXTS, GREEDY, use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate(TEXTS, GREEDY)
    out, err = capsys.readouterr()
    assert out == "" and re.search(r"Processed prompts: 100%.* 3/3 .*tokens/s", err)


def test_a_drafter_in_python_changes_only_the_rounds(llm, tiny, device):
    [plain] = llm.generate("abc", SEEDED)
    truth = plain.prompt_token_ids + plain.outputs[0].token_ids

    def chain(text, most):
        return np.array(truth[len(text) :][:most])

    def tree(text, most):
        right = [*truth[len(text) :], 0, 0]
        return Drafts([(right[0] + 1) % VOCABULARY, right[0], 3, right[1]], [-1, -1, 0, 1])

    for drafter, rounds in (chain, 4), (tree, 9):
        [output] = LLM(tiny, draft=drafter, device=device, kv_cache_tokens=512).generate("abc", SEEDED)
        assert output.outputs == plain.outputs and output.metrics.rounds == rounds


@pytest.mark.parametrize(
    ("drafter", "error", "message"),
    [
        (lambda *_: 1 / 0, ZeroDivisionError, "division"),
        (lambda *_: "ab", Error, "must give token ids"),
        (lambda *_: None, Error, "must give token ids"),
        (lambda *_: [VOCABULARY], Error, "the model's ids are"),
        (lambda *_: [2**40], Error, "too large"),
        (lambda *_: Drafts([1], [0]), Error, "must follow an earlier one"),
    ],
)
def test_a_faulty_drafter_raises(tiny, drafter, error, message):
    with pytest.raises(error, match=message):
        LLM(tiny, draft=drafter).generate("abc", GREEDY)


def test_a_drafters_failure_in_the_last_round_is_raised(tiny):
    def interrupted(*_):
        raise KeyboardInterrupt

    llm = LLM(tiny, draft=interrupted)
    second = llm.generate("abc", replace(SEEDED, draft_tokens=0))[0].outputs[0].token_ids[1]
    with pytest.raises(KeyboardInterrupt):
        llm.generate("abc", replace(SEEDED, stop_token_ids=[second]))


def test_a_program_may_fork_and_end_while_a_daemon_generates(build, tiny):
    program = f"""
import os, threading, forerun
forerun.__path__.append({str(build)!r})
llm = forerun.LLM({str(tiny)!r}, device="cpu", threads=2, enforce_eager=True)
if os.fork() == 0:
    try:
        llm.generate("a")
    except forerun.Error as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
started = threading.Event()
def work():
    for _ in llm.stream("a", forerun.SamplingParams(n=10_000, max_tokens=99)):
        started.set()
threading.Thread(target=work, daemon=True).start()
started.wait()
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=environment, timeout=60
    )
    assert result.returncode == 0 and "does not survive a fork" in result.stdout


def test_numbers_may_be_numpys(llm):
    expected = answers(llm.generate([1, 2, 3], replace(SEEDED, n=2)))
    assert answers(llm.generate(list(np.arange(1, 4)), replace(SEEDED, n=np.int64(2)))) == expected
    assert llm.detokenize(np.array(llm.tokenize("ab", add_special_tokens=False))) == "ab"


def test_a_drafter_cannot_use_its_engine(tiny):
    llm = LLM(tiny, draft=lambda *_: llm.generate("a"))
    with pytest.raises(Error, match="cannot use the engine"):
        llm.generate("abc", GREEDY)


def test_bad_input_names_its_cause(llm, tiny):
    for call, message in [
        (lambda: llm.generate(["a", [VOCABULARY]]), "prompt 1: .*263"),
        (lambda: llm.generate({"text": "a"}), "must have prompt or prompt_token_ids"),
        (lambda: llm.generate([b"a"]), "prompt must consist of"),
        (lambda: llm.generate("a", SamplingParams(top_p=2)), "top_p is 2"),
        (lambda: llm.generate("a", SamplingParams(temperature=float("nan"))), "temperature must"),
        (lambda: llm.generate("a", SamplingParams(max_tokens="3")), "max_tokens"),
        (lambda: llm.generate("a", SamplingParams(logprobs=21)), "logprobs is 21"),
        (lambda: llm.generate("a", SamplingParams(n=0)), "n is 0"),
        (lambda: llm.generate("a", {"top_p": 1}), "must be a SamplingParams"),
        (lambda: llm.generate(["a", "b"], [GREEDY]), "2 prompts and 1 sampling_params"),
        (lambda: llm.chat("Hello"), "messages"),
        (lambda: LLM(tiny / "absent"), "absent"),
        (lambda: LLM(tiny, threads="two"), "threads"),
        (lambda: LLM(tiny, dtype="float16"), "dtype"),
        (lambda: LLM(tiny, tensor_parallel_size=2), "mpirun"),
        (lambda: LLM(tiny, max_num_seqs=0), "^max_num_seqs is 0"),
        (lambda: LLM(tiny, device="a --threads"), '^device is "a --threads"'),
        (lambda: LLM(tiny, quantization="int3"), "^quantization is"),
        (lambda: LLM(tiny, tensor_parallel_size=7), "^tensor_parallel_size 7 does not divide"),
        (lambda: LLM(tiny, chat_template="absent.jinja"), "absent.jinja"),
        (lambda: LLM(tiny, speculative_config={"method": "eagle3"}), "speculative_config: model is missing"),
        (lambda: LLM(tiny, draft="self", speculative_config={}), "takes the place of draft"),
    ]:
        with pytest.raises(Error, match=message):
            call()
    with pytest.raises(PromptTooLong, match=r"prompt 1.* max_model_len"):
        llm.generate([[1], [1] * CONTEXT])
    with pytest.raises(TypeError, match="no argument 'tool'"):
        llm.chat([{"role": "user", "content": "a"}], tool=[])


def test_a_salt_scopes_the_prefix_cache(llm):
    prompt, brief = {"prompt": "The spare key lies under the third stair."}, replace(GREEDY, max_tokens=1)
    hits = [llm.generate(prompt | {"cache_salt": salt}, brief)[0].num_cached_tokens > 0 for salt in "aba"]
    assert hits == [False, False, True]


def test_half_a_surrogate_pair_is_a_replacement_character(llm):
    assert answers(llm.generate("a\ud800", GREEDY)) == answers(llm.generate("a\ufffd", GREEDY))
