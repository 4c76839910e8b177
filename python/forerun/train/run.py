"""A run from start to end: prompts, answers, training, the drafter's files and its acceptance."""

import fcntl
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict

import torch

from .acceptance import measure
from .corpus import Conversation, commonest_tokens, group_by_length, load_corpus, make_batch
from .dialects import describe
from .drafter import Drafter
from .dspark import DSpark
from .eagle import Eagle
from .engine import Engine
from .errors import TrainError
from .files import register, replacing, write_json
from .formats import read_drafter, stored_tensors, write_drafter
from .generate import answer_prompts, fill_journal, invent_prompts, invented_prompts
from .layers import default_aux_layers
from .options import DSPARK_LAYERS, Options
from .prompts import Json
from .report import as_svg, as_text
from .target import Target, Teacher, find_folder
from .trainer import Trainer
from .world import World

# Shares of --minutes. The engine makes tokens a few times slower than training reads them.
DATA_SHARE = 0.38
INVENTING_SHARE = 0.09  # part of DATA_SHARE

INVENTED_CONTEXT = 1024
GIVEN_CONTEXT = 4096


def run(options: Options, prompts: list[Json] | None) -> None:
    target = Target(options.model)
    drafter = read_drafter(find_folder(options.start), target) if options.start else None
    if drafter and options.method not in (None, drafter.method):
        raise TrainError(
            f"--method is {options.method}, but {options.start} is {drafter.method}; leave out --method"
        )
    world = World()
    work = options.out / "work"
    with claim(options, target, prompts) if world.leads else nullcontext():
        world.wait()
        make_data(options, target, prompts, world)
        world.wait()
        training, held_out = load_corpus(sorted(work.glob("answers-*.jsonl")))

        aux_layers = (
            drafter.shape.aux_layers if drafter else default_aux_layers(target.config.num_hidden_layers)
        )
        teacher = Teacher(target, aux_layers, world.device, world.dtype)
        drafter = drafter or fresh_drafter(options, target, teacher, world, training)
        trainer = Trainer(drafter, teacher, world, work / "checkpoint.pt")
        trainer.train(training, options.minutes * 60 * (1 - DATA_SHARE))
        world.close()
        if world.leads:
            finish(options, target, trainer, training, held_out)


@contextmanager
def claim(options: Options, target: Target, prompts: list[Json] | None) -> Iterator[None]:
    """Locks the output folder, and checks that what it holds belongs to this run."""
    work = options.out / "work"
    record = work / "run.json"
    if not record.exists() and any((options.out / n).exists() for n in ("config.json", "model.safetensors")):
        raise TrainError(f"{options.out} already holds a model; choose another --out")
    work.mkdir(parents=True, exist_ok=True)
    identity = {
        "MODEL": target.fingerprint,
        "--prompts": hashlib.sha256(json.dumps(prompts).encode()).hexdigest(),
        "--from": options.start,
        "--draft-vocab": options.draft_vocab,
        "--method": None if options.start or options.method == Eagle.method else options.method,
        "--layers": options.layers,
    }
    with (work / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TrainError(f"another run is training in {options.out}; choose another --out") from None
        earlier = json.loads(record.read_text()) if record.exists() else identity
        for name, value in identity.items():
            if earlier.get(name) != value:
                raise TrainError(f"{options.out} holds a run with another {name}; choose another --out")
        write_json(record, identity)
        yield


def make_data(options: Options, target: Target, prompts: list[Json] | None, world: World) -> None:
    """Each process runs an engine and keeps its own journals."""
    work, seconds = options.out / "work", options.minutes * 60
    context = min(GIVEN_CONTEXT if prompts else INVENTED_CONTEXT, target.config.max_position_embeddings)
    engine = Engine(options.engine, target.folder, context, world.gpu)
    if prompts:
        own, budget = prompts[world.rank :: world.size] or prompts, seconds * DATA_SHARE
    else:
        journal = work / f"prompts-{world.rank}.jsonl"
        fill_journal(journal, seconds * INVENTING_SHARE, world.leads, lambda _: invent_prompts(engine))
        own, budget = invented_prompts(journal), seconds * (DATA_SHARE - INVENTING_SHARE)
    journal = work / f"answers-{world.rank}.jsonl"
    fill_journal(journal, budget, world.leads, lambda done: answer_prompts(engine, own, done))


def fresh_drafter(
    options: Options, target: Target, teacher: Teacher, world: World, training: list[Conversation]
) -> Drafter:
    vocab_size = target.config.vocab_size
    count = options.draft_vocab or (16_384 if vocab_size <= 65_536 else 32_000)
    vocabulary = commonest_tokens(training, vocab_size, count)
    torch.manual_seed(0)  # every process starts from the same weights
    if options.method != DSpark.method:
        return Eagle.fresh(target.config, teacher, vocabulary)
    sample = make_batch(group_by_length(training, world.batch_tokens)[-1], world.device)
    return DSpark.fresh(target.config, teacher, vocabulary, sample, options.layers or DSPARK_LAYERS)


def finish(
    options: Options,
    target: Target,
    trainer: Trainer,
    training: list[Conversation],
    held_out: list[Conversation],
) -> None:
    out, teacher, world = options.out, trainer.teacher, trainer.world
    config = describe(trainer.drafter, target, options.command())
    write_drafter(out, config, stored_tensors(trainer.drafter, teacher, options.compact))

    # Read the drafter back, so that the measurement includes the rounding of its stored weights.
    table = measure(read_drafter(out, target).to(world.device), teacher, world, held_out)
    results = {
        "hardware": f"{world.size} x {world.hardware}",
        "training_answers": len(training),
        "training_tokens": sum(len(each.scored_columns()) for each in training),
        "steps": trainer.steps,
        "tokens_seen": trainer.tokens,
        "held_out_answers": len(held_out),
        "held_out_tokens": sum(len(each.scored_columns()) for each in held_out),
        "depths": [asdict(row) for row in table],
    }
    write_json(out / "acceptance.json", results)
    with replacing(out / "acceptance.svg") as partial:
        partial.write_text(as_svg(table))
    register(out, target.fingerprint)
    print(f"Acceptance on {len(held_out)} held-out greedy answers\n{as_text(table)}")
    print(f"The drafter is in {out}, and --draft auto now uses it for {options.model}.")
