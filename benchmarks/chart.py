"""Draws the README's chart from the last run's results."""

from matplotlib.figure import Figure

from .measure import recorded

results = recorded()
saves, converts = results["400M"], results["ZeRO-3 to float32, RAM disk"]
panels = {
    "Training stands still for a save": {
        "accelerator.save_state": saves["stock save"],
        "DCP async_save": saves["DCP async_save stall"],
        "accel_ckpt, background": saves["background stall"],
        "a plain memory copy": saves["plain copy"],
    },
    "Converting to float32": {
        "zero_to_fp32.py": converts["zero_to_fp32.py"],
        "accel-ckpt convert": converts["accel-ckpt convert"],
        "cp of the output": converts["cp"],
    },
}
figure = Figure(figsize=(10, 2.4), layout="constrained")
for axes, (title, seconds) in zip(figure.subplots(1, 2), panels.items(), strict=True):
    colours = ["#1a7f64" if "ckpt" in name else "#9aa0a6" for name in seconds]
    axes.bar_label(axes.barh(list(seconds), list(seconds.values()), color=colours), fmt="%.2f s", padding=3)
    axes.set(title=title, xticks=[], xlim=(0, 1.2 * max(seconds.values())))
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
figure.savefig("docs/benchmark.png", dpi=110)
