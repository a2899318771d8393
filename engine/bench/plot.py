"""Plots training throughput against the number of tenants."""

from pathlib import Path

from matplotlib.figure import Figure as Canvas

from engine.bench.baselines import TRAINING_BASELINES
from engine.bench.report import Report


def plot_sweep(report: Report, path: Path) -> None:
    sweep = [figure for figure in report.figures if figure.workload == "sweep"]
    tenants = [figure.details["tenants"] for figure in sweep]
    canvas = Canvas(figsize=(7, 4), dpi=120, layout="constrained")
    axes = canvas.subplots()
    axes.plot(tenants, [figure.median for figure in sweep], marker="o", label="warmloop, through the SDK")
    axes.fill_between(tenants, [min(f.values) for f in sweep], [max(f.values) for f in sweep], alpha=0.2)
    baselines = [f for f in report.figures if f.workload == "tenants" and f.name in TRAINING_BASELINES]
    for figure, style in zip(baselines, [":", "--", "-."], strict=False):
        # A baseline serves tenants in turn, so their number does not change its rate.
        axes.axhline(figure.median, color="gray", linestyle=style, label=figure.name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(tenants, [str(count) for count in tenants])
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="Tenants", ylabel="Trained tokens a second", ylim=(0, None))
    axes.set_title(f"{report.setup['preset']['name']} on {report.setup['hardware']}")
    axes.legend(frameon=False)
    canvas.savefig(path)
