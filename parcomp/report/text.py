"""A report as text. Its first lines say whether the plan fits and how fast it is."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from parcomp.plan import Plan, resolve
from parcomp.plan.budgets import spelled_size as size
from parcomp.report.data import Activation, Collective, Report, Segment, Weight
from parcomp.report.naming import pattern, spanned
from parcomp.report.page import Page, many, rate, seconds, settings

_ALWAYS_SHOWN = ("shard", "tp", "batch", "seq_len", "accumulate", "recompute", "offload", "reduce")
_SHOWN_ELSEWHERE = ("cluster", "nodes")
USUAL = resolve(Plan(), world=1, on_gpu=True)
_MOST_BUFFERS, _MOST_NAMES, _BAR = 4, 12, 24
_SMALL = 1 / 64  # of a segment's largest value
PLACED = {"keep": "kept", "recompute": "recomputed", "offload": "offloaded"}


def report_text(report: Report) -> str:
    page = Page()
    sections = _summary, write_advice, _memory, _time, _collectives, _axes, _activations, _weights, _fp8
    for section in sections:
        section(page, report)
    return str(page)


def subject(report: Report) -> str:
    trained = f" ({report.trained_parameters:,} trained)" * (report.trained_parameters != report.parameters)
    return f"{report.architecture}, {report.parameters:,} parameters{trained}"


def hardware(report: Report) -> str:
    return f"{report.gpus:,} x {report.gpu} in {many(report.nodes, 'node')}"


def choices(plan: Plan) -> str:
    usual, values = USUAL.to_dict(), plan.to_dict()
    shown = [x for x in _ALWAYS_SHOWN if values[x] is not None]
    shown += [x for x in values if values[x] != usual[x] and x not in (*shown, *_SHOWN_ELSEWHERE)]
    return settings((field, values[field]) for field in shown)


def verdict(report: Report) -> str:
    if report.fits:
        return f"Fits: {size(report.peak_bytes)} of {size(report.budget_bytes)} on each GPU."
    sides = (
        (report.peak_bytes, report.budget_bytes, "each GPU"),
        (report.host_peak_bytes, report.host_budget_bytes, "the host for each rank"),
    )
    over = (
        f"{size(n)} on {x}, which is {size(n - most)} over {size(most)}" for n, most, x in sides if n > most
    )
    return f"Does not fit: {', and '.join(over)}."


def _summary(page: Page, report: Report) -> None:
    page.heading(f"{subject(report)}, on {hardware(report)}")
    page.line(choices(report.plan))
    if report.plan.batch is None or report.plan.seq_len is None:
        page.line("a call takes " + ", ".join(f"{name} {list(x)}" for name, x in report.inputs.items()))
    page.heading(verdict(report))
    page.line(
        f"Predicted{', if it did' * (not report.fits)}: {seconds(report.step_s)} a step, "
        f"{rate(report.tokens_per_s_per_gpu)} tokens/s per GPU, {report.mfu:.1%} MFU.",
        indent=0,
    )
    write_notes(page, report.notes)


def write_notes(page: Page, notes: tuple[str, ...]) -> None:
    if notes:
        page.heading("Notes")
    for note in notes:
        page.line(note)


def write_advice(page: Page, report: Report) -> None:
    if not report.advice:
        if not report.fits:
            page.heading("No change of degrees, batch or nodes that was tried makes it fit.")
        return
    page.heading("What to try next" if report.fits else "What would fit, the smallest change first")
    rows = [("", "memory", "step", "tokens/s per GPU", "")]
    for x in report.advice:
        gain = f"{x.tokens_per_s_per_gpu / report.tokens_per_s_per_gpu - 1:+.0%}" * report.fits
        figures = size(x.peak_bytes), seconds(x.step_s), rate(x.tokens_per_s_per_gpu), gain
        rows.append((settings(x.change.items()), *figures))
    page.table("~>>>>", rows)


def _shares(page: Page, parts: dict[str, tuple[str, float]]) -> None:
    total = sum(n for _, n in parts.values()) or 1
    rows = (
        (name, text, f"{n / total:.0%}", "#" * round(_BAR * n / total)) for name, (text, n) in parts.items()
    )
    page.table("<>><", rows)


def _memory(page: Page, report: Report) -> None:
    page.heading(f"Memory of a GPU at its peak, in {report.peak_at}")
    _shares(page, {name: (size(n), n) for name, n in report.memory.items()})
    if report.host_peak_bytes:
        parts = ", ".join(f"{name} {size(n)}" for name, n in report.host_memory.items() if n)
        used = f"{size(report.host_peak_bytes)} of {size(report.host_budget_bytes)}"
        page.line(f"On the host, a rank uses {used}: {parts}.")
    if report.buffers:
        page.line("The largest buffers and temporaries, each counted while it lives:")
        rows = (
            (f"{x.count} x " * (x.count > 1) + size(x.bytes), x.name) for x in report.buffers[:_MOST_BUFFERS]
        )
        page.table(">~", rows, indent=4)


def _time(page: Page, report: Report) -> None:
    page.heading(f"Predicted time of a step of {many(report.tokens_per_step, 'token')}")
    parts = {
        "compute": report.compute_s,
        "exposed communication": report.exposed_comm_s,
        "slowed by overlap": report.slowdown_s,
        "waiting for launches": report.launch_s,
        **({"waiting for other stages": report.bubble_s} if report.plan.pp != 1 else {}),
        "optimizer": report.optimizer_s,
    }
    _shares(page, {name: (seconds(n), n) for name, n in parts.items()})
    if report.cuda_graph_layers:
        page.line(f"CUDA graphs stand for {many(report.cuda_graph_layers, 'layer')}, which spares launches.")
    page.line(
        f"{rate(report.tokens_per_s_per_gpu * report.gpus)} tokens/s in all, and {report.tflops_per_gpu:.1f} "
        "TFLOP/s per GPU. That and MFU count a rank's GEMMs and attention, forward and backward, "
        "without masked or recomputed work, against the GPU's dense bf16 peak."
    )


def _collectives(page: Page, report: Report) -> None:
    if not report.collectives:
        return
    page.heading("Communication in a step")
    groups: dict[str, list[Collective]] = defaultdict(list)
    for x in both_passes(report.collectives):
        groups[group_name(x)].append(x)
    rows: list[tuple[str, ...]] = [("", "of", "count", "size", "each", "exposed")]
    for title, found in groups.items():
        rows.append((title,))
        rows += [
            (x.operation, x.subject, f"{x.count:,}", size(x.bytes), seconds(x.each_s), seconds(x.exposed_s))
            for x in sorted(found, key=lambda x: (x.operation, -x.count))
        ]
    page.table("<~>>>>", rows, indent=4)


def _axes(page: Page, report: Report) -> None:
    accounts = {"Context": report.context_parallelism, "Expert": report.expert_parallelism}
    for axis, lines in (*accounts.items(), ("Pipeline", report.pipeline_parallelism)):
        if lines:
            page.heading(f"{axis} parallelism")
        for line in lines:
            page.line(line)


def group_name(collective: Collective) -> str:
    if collective.group == "host":
        return "host: copies to and from pinned memory"
    where = f"across {collective.nodes} nodes" if collective.crosses_nodes else "inside a node"
    return f"{collective.group}: {collective.ranks} ranks {where}"


def both_passes(collectives: tuple[Collective, ...]) -> list[Collective]:
    """With those of forward and backward that are otherwise equal added up."""
    merged: dict[Collective, Collective] = {}
    for x in collectives:
        key = replace(x, phase="", count=0, exposed_s=0.0)
        known = merged.get(key, key)
        merged[key] = replace(key, count=known.count + x.count, exposed_s=known.exposed_s + x.exposed_s)
    return list(merged.values())


def placed(segment: Segment) -> str:
    """The bytes that are one step's own, by placement."""
    own = [x for x in segment.activations if not x.shared]
    sums = {word: sum(x.bytes for x in own if x.placement == key) for key, word in PLACED.items()}
    return ", ".join(f"{size(n)} {word}" for word, n in sums.items() if n) or "nothing of its own"


def _activations(page: Page, report: Report) -> None:
    shown = [segment for segment in report.segments if segment.activations]
    if shown:
        page.heading("What backward needs of each, by the names in `parcomp code`")
    for index, segment in enumerate(shown):
        page.line(
            f"{segment.name}{f' ({spanned(segment.layers)})' * bool(segment.layers)}: {placed(segment)}"
        )
        own = set(segment.activations)
        alike = (x for x in shown[:index] if x.layers and {a.name for a in own} >= _held(x))
        first = next((x for x in alike if 2 * len(own & set(x.activations)) > len(own)), None)
        changed = [x for x in segment.activations if not first or x not in first.activations]
        if first:
            page.line(f"as {first.name}{', except' * bool(changed)}", indent=4)
        page.table("><~", _values(changed, max(x.bytes for x in own)), indent=6)


def _held(segment: Segment) -> set[str]:
    return {x.name for x in segment.activations if x.placement != "recompute"}


def _values(values: list[Activation], largest: int) -> Iterator[tuple[str, ...]]:
    groups: dict[tuple[str, str], list[Activation]] = defaultdict(list)
    for x in sorted(values, key=lambda x: (list(PLACED).index(x.placement), -x.bytes)):
        groups[x.placement, x.reason].append(x)
    for (placement, reason), found in groups.items():
        large = [x for x in found if x.bytes > _SMALL * largest][:_MOST_NAMES]
        small = found[len(large) :]
        names = ", ".join(x.name for x in small[:_MOST_NAMES]) + ", ..." * (len(small) > _MOST_NAMES)
        yield (f"{PLACED[placement]}: {reason}" + f" ({names})" * (not large),)
        yield from ((size(x.bytes), x.name, x.module if x.module != x.name else "") for x in large)
        if large and small:
            yield size(sum(x.bytes for x in small)), f"{len(small)} more", ""


def _weights(page: Page, report: Report) -> None:
    if not report.weights:
        return
    first, tp = min(report.weights, key=lambda x: x.ep), report.plan.tp
    page.heading("Parameters")
    ways = [f"dealt out to {report.plan.pp} pp ranks"] * (report.plan.pp != 1)
    ways += [f"split over {tp} tp ranks as below"] * (tp != 1)
    ways += [f"sharded over {first.shard} ranks, each layer as one flat buffer"] * (first.shard > 1)
    ways += [f"replicated {first.replicas} times"] * (first.replicas > 1)
    page.line(f"They are {', then '.join(ways) or 'whole on the one rank'}.")
    if (dealt := max(report.weights, key=lambda x: x.ep)).ep > 1:
        ways = [f"dealt out to {dealt.ep} ep ranks", *[f"sharded over {dealt.shard}"] * (dealt.shard > 1)]
        ways += [f"replicated {dealt.replicas} times"] * (dealt.replicas > 1)
        page.line(f"Experts are {', then '.join(ways)}.")
    groups: dict[Weight, list[str]] = defaultdict(list)
    for weight in report.weights:
        groups[replace(weight, name=pattern(weight.name))].append(weight.name)
    rows = []
    for x, names in groups.items():
        split = "replicated" if x.tp_dim is None else f"dim {x.tp_dim}"
        how = ", ".join([split] * (tp != 1) + ["experts"] * (x.ep > 1) + ["frozen"] * (not x.trained))
        rows.append((spanned(names), str(list(x.shape)), how))
    page.table("~<<", rows, indent=4)
    # The table has said which are split.
    for line in (x for x in report.tensor_parallelism if not x.startswith("split along")):
        page.line(line)


def _fp8(page: Page, report: Report) -> None:
    if report.plan.precision != "fp8":
        return
    groups: dict[str, list[str]] = defaultdict(list)
    for x in report.weights:
        if x.precision == "fp8":
            groups["in fp8" + ", cast after a gather in bf16" * (x.gathered_in != "fp8")].append(x.name)
        elif x.reason:
            groups[f"left in bf16, since {x.reason}"].append(x.name)
    count = sum(x.precision == "fp8" for x in report.weights)
    page.heading(f"Matrices in fp8: {count} of {sum(map(len, groups.values()))}")
    for title, names in groups.items():
        page.line(f"{title}:")
        page.line(spanned(names), indent=4)
