"""From a calibration's figures to a plan: for each layer, the cheapest formats under which it holds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from warmtalk.config.precision import BF16, CONTEXT_LINEARS, EIGHT_BIT_KERNEL, LINEARS, EightBitFormat, PrecisionPlan
from warmtalk.errors import abbreviate

Report = Mapping[str, Any]  # calibration.json
Choice = dict[str, str]  # a format for some of one block's linears, and perhaps for its "kernel" of self-attention

MARGIN = 1.2  # on what was measured, so that the limit holds on other pictures, prompts and noise
_FEEDING_NO_ATTENTION = ("self_attn.o", "cross_attn.o", "ffn.0", "ffn.2")


def choose_plan(report: Report, format: EightBitFormat, limit: float, has_fp8: bool = True) -> PrecisionPlan:
    if not measures_both_formats(report):
        linears, attentions = (
            frozenset(name for name, error in report[table].items() if not error <= limit)
            for table in ("linear_errors", "attention_errors")
        )
        return PrecisionPlan(linears, frozenset(map(int, attentions)))

    # Rotation spreads a huge channel over its neighbours, where FP8 would leave them alone.
    formats = [format, "fp8", BF16] if format == "int8" and has_fp8 else [format, BF16]
    chosen: dict[tuple[int, str], str] = {}
    for block in range(count_blocks(report)):
        for choices in _choices(formats):
            holding = (
                choice
                for choice in choices
                if all(MARGIN * error <= limit for error in _errors(report, block, choice).values())
            )
            chosen |= {(block, name): each for name, each in next(holding, choices[-1]).items()}

    def linears_in(wanted: str) -> frozenset[str]:
        return frozenset(
            f"blocks.{i}.{name}" for (i, name), each in chosen.items() if each == wanted and name in LINEARS
        )

    attentions_in_16_bits = frozenset(i for (i, name), each in chosen.items() if (name, each) == ("kernel", BF16))
    fp8_linears = linears_in("fp8") if format == "int8" else frozenset()
    return PrecisionPlan(linears_in(BF16), attentions_in_16_bits, format, fp8_linears)


def remaining_errors(report: Report, plan: PrecisionPlan) -> dict[str, float]:
    """What was measured of each linear and each attention, in the formats that the plan gives them."""
    if not measures_both_formats(report):
        linears = {name: error for name, error in report["linear_errors"].items() if name not in plan.linears}
        attentions = report["attention_errors"].items()
        return linears | {f"blocks.{i}.self_attn": error for i, error in attentions if int(i) not in plan.attentions}
    errors: dict[str, float] = {}
    for block in range(count_blocks(report)):
        kernel = BF16 if block in plan.attentions else EIGHT_BIT_KERNEL
        errors |= _errors(report, block, {**dict.fromkeys(LINEARS, BF16), **plan.formats(block), "kernel": kernel})
    return errors


def holds(report: Report, plan: PrecisionPlan, limit: float) -> bool:
    """Whether a stored plan is careful enough. It may be more careful than `choose_plan` would be."""
    if not measures_both_formats(report):
        return plan.format == "fp8" and all(error <= limit for error in remaining_errors(report, plan).values())
    return all(MARGIN * error <= limit for error in remaining_errors(report, plan).values())


def describe(report: Report, plan: PrecisionPlan) -> str:
    """The worst figure that remains, and what was promoted."""
    errors = remaining_errors(report, plan)
    worst = max(errors, key=errors.__getitem__, default=None)
    parts = [f"the worst layer in {plan.format} is {errors[worst]:.1%} off ({worst})"] if worst else []
    blocks = range(count_blocks(report))
    linears = [f"blocks.{block}.{name}" for block in blocks for name in LINEARS]
    promotions = (
        ([name for name in linears if name in plan.fp8_linears], f"{len(linears)} linears", "FP8"),
        ([name for name in linears if name in plan.linears], f"{len(linears)} linears", "16 bits"),
        ([f"blocks.{block}" for block in sorted(plan.attentions)], f"{len(blocks)} self-attentions", "16 bits"),
    )
    promoted = [
        f"{len(names)} of {of_all} promoted to {target} ({abbreviate(names)})"
        for names, of_all, target in promotions
        if names
    ]
    return "; ".join([*parts, *(promoted or ["nothing was promoted"])])


def measures_both_formats(report: Report) -> bool:
    """An earlier release's has one figure for each layer: in FP8, and for an attention from 16-bit inputs."""
    return "blocks.0.self_attn" in report["attention_errors"]


def count_blocks(report: Report) -> int:
    return len(report["linear_errors"]) // len(LINEARS)


def _choices(formats: Sequence[str]) -> Iterator[list[Choice]]:
    """For each part of a block that is decided as one, its choices, cheapest first.

    A 16-bit self-attention costs four times what a 16-bit qkv does. 16-bit keys and values of the prompt and the
    picture cost only memory.
    """
    yield [{"self_attn.qkv": qkv, "kernel": kernel} for kernel in (EIGHT_BIT_KERNEL, BF16) for qkv in formats]
    cross = [(q, context) for q in formats for context in formats]
    yield [{"cross_attn.q": q} | dict.fromkeys(CONTEXT_LINEARS, context) for q, context in cross]
    for name in _FEEDING_NO_ATTENTION:
        yield [{name: format} for format in formats]


def _errors(report: Report, block: int, choice: Choice) -> dict[str, float]:
    prefix, attentions = f"blocks.{block}.", report["attention_errors"]
    errors = {
        name: report["linear_errors"][prefix + name][format]
        for name, format in choice.items()
        if name in LINEARS and format != BF16
    }
    if "kernel" in choice:  # a GPU with no 8-bit kernel runs the same plan
        by_kernel = attentions[prefix + "self_attn"][choice["self_attn.qkv"]]
        errors["self_attn"] = max(by_kernel[choice["kernel"]], by_kernel[BF16])
    if "cross_attn.q" in choice:
        errors["cross_attn"] = attentions[prefix + "cross_attn"][choice["cross_attn.q"]][choice["cross_attn.k"]]
    return {prefix + name: error for name, error in errors.items()}
