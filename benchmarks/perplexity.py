"""The time to a perplexity"""

import statistics
import time
from contextlib import nullcontext

import fastai.text.all as fa
import matplotlib.pyplot as plt
import torch

from benchmarks import corpora
from benchmarks.measure import apart, at_least, at_most, check, duration, percent, table, times
from benchmarks.step import HAS_BFLOAT16, NEGATIVES, awd_lstm, simulated_bfloat16
from fastai_lmfast import FastLMDataLoaders, FastStep, TokenPerplexity, build_store

SEEDS, N_STEPS, LONGER = (0, 1, 2), 500, 1.25
METHOD = f"""\
The small AWD-LSTM with 60,008 tokens, from nothing, for one one-cycle epoch of a little over {N_STEPS} steps at 32×72
on IMDB reviews. It is scored on 100 other reviews, with the whole softmax in float32. A seed decides the initial
weights, the dropout and the shuffle. The clock is one core's CPU time in training, without the scoring. Tuned is
`FastStep(negatives={NEGATIVES})`, with `to_bf16()` if the CPU has the instructions. Its longer fit has a quarter more
reviews, and so steps. The exact row is stock's plain `Learner` for seed 0, and `FastStep()` for the others.
"""


def curve(seed, kind, length=1, n_points=1):
    "The seconds, the steps and the perplexity at `n_points` even stages of a fit."
    torch.set_num_threads(1)
    reviews, vocab = corpora.imdb(), corpora.imdb_vocab()
    train, valid = (build_store(part, vocab=vocab) for part in (reviews[200:][: int(3950 * length)], reviews[:100]))
    dls = FastLMDataLoaders.from_store(train, valid, bs=32, seq_len=72, seed=seed, device="cpu")
    judge = awd_lstm(dls, is_small=True, metrics=TokenPerplexity(), cbs=FastStep())
    fa.set_seed(seed)
    steps = {"stock": [], "exact": [FastStep()]}.get(kind, [FastStep(negatives=NEGATIVES)])
    learn, points, clock = awd_lstm(dls, is_small=True, cbs=steps), [], {}
    stages = {len(dls.train) * (i + 1) // n_points for i in range(n_points)}
    assert len(dls.train) >= N_STEPS

    def score(cb):
        if cb.training and cb.iter + 1 in stages:
            seconds = time.process_time() - clock["start"]
            judge.model.load_state_dict(learn.model.state_dict())
            with torch.random.fork_rng():
                points.append([seconds, cb.iter + 1, judge.validate()[1]])
            clock["start"] = time.process_time() - seconds

    def skip(cb):
        raise fa.CancelValidException

    with simulated_bfloat16() if kind == "bf16" and not HAS_BFLOAT16 else nullcontext():
        clock["start"] = time.process_time()
        learn = learn.to_bf16() if kind == "bf16" else learn
        learn.fit_one_cycle(1, 1e-2, cbs=fa.Callback(after_batch=score, before_validate=skip))
    return points


def draw(curves):
    _, ax = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    for name, points in curves.items():
        ax.plot([point[0] for point in points], [point[2] for point in points], marker="o", markersize=4, label=name)
    ax.axhline(curves["Stock"][-1][2], color="grey", linewidth=0.8, linestyle="--", label="Stock's last")
    ax.set(xscale="log", xlabel="seconds of training on one core", ylabel="validation perplexity")
    ax.legend(frameon=False)
    plt.savefig("nbs/images/perplexity.png", dpi=110)


def report():
    corpora.imdb_vocab()
    tuned = "bf16" if HAS_BFLOAT16 else "negatives"
    longer, stock = apart(curve, 0, tuned, LONGER, 10, cores=1), apart(curve, 0, "stock", 1, 5, cores=1)
    draw({"Stock": stock, "Tuned, the longer fit": longer})
    ends = {kind: [apart(curve, seed, kind, cores=1)[-1][2] for seed in SEEDS] for kind in ("negatives", "bf16")}
    ends["exact"] = [stock[-1][2], *(apart(curve, seed, "exact", cores=1)[-1][2] for seed in SEEDS[1:])]
    means = {kind: statistics.mean(scores) for kind, scores in ends.items()}
    names = {"exact": "Exact", "negatives": "Negatives", "bf16": "Negatives and bfloat16"}
    names["bf16"] += "" if HAS_BFLOAT16 else ", simulated"
    rows = [[name, *map("{:.1f}".format, [*ends[kind], means[kind]])] for kind, name in names.items()]
    (stock_seconds, stock_steps, goal), spread = stock[-1], max(ends["negatives"]) - min(ends["negatives"])
    seconds, n_steps, reached = next((point for point in longer if point[2] <= goal), longer[-1])
    check(
        at_least("Stock over tuned, the time to its perplexity", stock_seconds / seconds if reached <= goal else 0, 8),
        at_most("Negatives over exact, perplexity", means["negatives"] / means["exact"] - 1, 0.05, percent),
        at_most("bfloat16's change in perplexity", abs(means["bf16"] - means["negatives"]), spread, "{:.1f}".format),
    )
    simulated = (
        " This CPU lacks bfloat16 instructions, so that row's products are simulated: rounded to bfloat16, multiplied "
        "and summed in float32, and rounded again, as the instructions do."
    )
    return [
        METHOD,
        "![Perplexity against time](images/perplexity.png)\n",
        f"Stock reaches {goal:.1f} in {duration(stock_seconds)} and {stock_steps} steps. The tuned step reaches "
        f"{reached:.1f} in {duration(seconds)} and {n_steps} steps: {times(stock_seconds / seconds)} sooner.\n",
        table(["Perplexity at equal steps", *map("Seed {}".format, SEEDS), "Mean"], *rows),
        f"Negatives change the mean by {means['negatives'] / means['exact'] - 1:+.1%}. bfloat16 changes it by "
        f"{means['bf16'] - means['negatives']:+.1f} more, where the seeds lie {spread:.1f} apart."
        f"{'' if HAS_BFLOAT16 else simulated}\n",
    ]
