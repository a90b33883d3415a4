"""`warmtalk bench`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from app.cli.options import with_profile
from app.cli.terminal import console
from bootstrap.restore.step import StepContext
from bootstrap.steps import engines
from warmtalk.config.profile import Profile, check_weights_folder
from warmtalk.config.settings import PRESETS, Preset, Settings
from warmtalk.errors import InputError
from warmtalk.system.digests import Digests
from warmtalk.system.threads import limit_threads


@with_profile
def bench(
    profile: Profile,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="By default the profile's first.")] = None,
    window: Annotated[int | None, typer.Option(metavar="N", help="Frames in a window.")] = None,
    motion_frames: Annotated[int | None, typer.Option(metavar="N", help="Frames kept from the window before.")] = None,
    preset: Annotated[Preset, typer.Option(metavar="NAME", help=f"One of {', '.join(PRESETS)}.")] = "standard",
    windows: Annotated[int, typer.Option(min=1, max=100, metavar="N", help="How many windows to time.")] = 4,
    baselines: Annotated[bool, typer.Option(help="Time the eager and the compiled baseline too.")] = True,
    shares: Annotated[bool, typer.Option(help="Project 2, 4 and 8 GPUs from one rank's share.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Time this machine, on stand-in weights unless --weights names others."""
    settings = Settings(size=size, window=window, motion_frames=motion_frames, preset=preset)
    if profile.gpus > 1:
        raise InputError("bench times one GPU: --shares projects more, and `generate --stand-in --gpus N` times them.")
    if shares and (profile.needs_engines or profile.cuda_graphs):
        raise InputError("--shares takes neither the tensorrt backend nor cuda_graphs, as --gpus does not.")
    if profile.two_speakers:
        console.print("bench times one speaker, whatever two_speakers says.")
    if not profile.tiny and profile.weights is None and not profile.files.named:
        profile = replace(profile, stand_in=True)
    settings.resolved(profile, profile.default_sizes[0])  # refuses a bad window before torch's slow import
    check_weights_folder(profile)
    if profile.weights:
        console.print(
            "bench applies no calibration or proof. `warmtalk restore --check` has the served forward's time."
        )
    from app.bench import measure

    with limit_threads(profile.tiny):
        figures = measure.bench(profile, settings, windows, baselines, console.print, _engines(profile), shares)
    print(json.dumps(figures, indent=2) if as_json else as_text(figures))


def _engines(profile: Profile) -> Path | None:
    """The restore's engines for these weights, if they are up to date. A benchmark builds none."""
    built = engines.check(StepContext("bench", profile, Digests(profile.home, remember=False)))
    if built.status == "needed":
        console.print(f"Leaving out tensorrt, as no restore has built engines from these weights ({built.detail}).")
    return profile.paths.engines if built.status == "ok" else None


def as_text(figures: dict[str, Any]) -> str:
    rows, machine = figures["rows"], dict(figures["machine"])
    eager = next((row["forward_seconds"] for row in rows if row["name"] == "eager baseline"), None)
    columns = [
        {
            "": row["name"],
            "attention": row["attention"],
            "a forward, s": f"{row['forward_seconds']:.3f}",
            "  times as fast as eager": f"{eager / row['forward_seconds']:.2f}" if eager else "",
            "  times the floor": f"{row['over_floor']:.2f}" if row["over_floor"] else "",
            "  error against reference": f"{row['error']:.4f}",
            "a later window, s": f"{row['window_seconds']:.2f}",
            **{f"  {stage}": f"{seconds:.3f}" for stage, seconds in row["stage_seconds"].items()},
            "new frames a second": f"{row['frames_a_second']:.1f}",
            "windows timed": str(row["windows"]),
            "peak GPU memory, GB": f"{row['peak_gb']:.1f}" if row["peak_gb"] else "",
        }
        for row in rows
    ]
    lines = [
        f"{machine.pop('device')}; " + ", ".join(f"{name} {version}" for name, version in machine.items()),
        f"{figures['model']}, {figures['weights']} weights; {figures['preset']} preset; {figures['window']} frames of "
        f"{figures['size']}, {figures['motion_frames']} of them motion frames; {figures['tokens']:,} tokens"
        + ("; CUDA graphs" if figures["cuda_graphs"] else "")
        + (f"; {figures['streamed_blocks']} blocks streamed" if figures["streamed_blocks"] else "")
        + (f"; an H100's floor is {figures['floor_seconds']:.3g} s a forward" if rows[0]["over_floor"] else ""),
        "",
    ]
    for label in columns[0]:
        if any(column[label] for column in columns):
            lines.append(f"{label:<26}" + "".join(f"{column[label]:>19}" for column in columns))
    for row in (row for row in rows if row["kernels"]):
        lines += [
            "",
            f"{'kernels in a window of ' + row['name']:<52}{'ms':>9}{'share':>8}{'launches':>10}{'TFLOP/s':>9}",
        ]
        lines += map(_kernel_line, row["kernels"])
    if figures["attention_ms"]:
        lines += ["", "self-attention, ms"]
        lines += [f"  {name:<24}{ms:>19.2f}" for name, ms in figures["attention_ms"].items()]
    if figures["shares"]:
        lines += ["", "a later window on more GPUs"]
    for share in figures["shares"]:
        stages = ", ".join(f"{stage} {seconds:.3f}" for stage, seconds in share["stage_seconds"].items())
        lines.append(
            f"  {share['gpus']}: projected {share['projected_seconds']:.2f} s, from {share['sent_bytes'] / 1e9:.3g} GB "
            f"sent and one rank's {share['share_seconds']:.2f} s ({stages})"
        )
    return "\n".join(lines)


def _kernel_line(kernel: dict[str, Any]) -> str:
    name = kernel["name"].removeprefix("void ").replace("at::native::", "")
    rate = f"{kernel['tflops']:9,.0f}" if kernel["tflops"] else ""
    return f"  {name:<50.50}{1000 * kernel['seconds']:9.1f}{kernel['share']:8.1%}{kernel['launches']:10}{rate}"
