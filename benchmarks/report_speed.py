"""How long the report takes to write and to open: python -m benchmarks.report_speed.

With --picture DIR FILE, it saves the top of DIR's page as a PNG instead. Both need Chromium.
"""

import argparse
import contextlib
import io
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from benchmarks.synthetic_records import atlas_sized
from memarch.report import dashboard
from memarch.report.placement import write_atlas
from memarch.report.publish import rebuild
from memarch.results.leaderboard import leaderboards
from memarch.results.panels import build_panels
from memarch.results.records import read_records, write_record

PAINTED = (
    "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
)


@contextlib.contextmanager
def browser_page() -> Iterator[Page]:
    quiet = [f"--disable-{part}" for part in ("gpu", "background-networking", "component-update")]
    with sync_playwright() as driver:
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = driver.chromium.launch(executable_path=path, args=quiet)
        yield browser.new_page(offline=True, viewport={"width": 1400, "height": 900})


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        work()
    return time.process_time() - started


def opening(path: Path) -> str:
    """From the start of navigation to the first frame after the page is drawn, in a new browser."""
    with browser_page() as page:
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable")
        page.goto(path.as_uri())
        clock = page.evaluate(PAINTED) / 1000
        metrics = {m["name"]: m["value"] for m in tools.send("Performance.getMetrics")["metrics"]}
    return (
        f"{path.stat().st_size / 2**20:.1f} MiB, which opens in {clock:.2f} s on the clock "
        f"and {metrics['ProcessTime']:.2f} s of the tab's CPU"
    )


def save_picture(directory: Path, picture: Path, scratch: Path) -> None:
    records, path = read_records(directory), scratch / "report.html"
    boards = leaderboards(build_panels(records))
    path.write_text(dashboard.render(directory.resolve().name, records, boards), "utf-8")
    with browser_page() as page:
        page.goto(path.as_uri())
        height = page.evaluate("document.getElementById('curves').offsetTop - 16")
        page.screenshot(
            path=picture, full_page=True, clip={"x": 0, "y": 0, "width": 1400, "height": height}
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("layers", 63), ("budgets", 3), ("seeds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--picture", nargs=2, type=Path, metavar=("DIR", "FILE"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.picture:
            save_picture(options.picture[0], options.picture[1], Path(name))
            return
        atlas, sweep = Path(name, "atlas"), Path(name, "sweep")
        seconds = cpu_seconds(partial(write_atlas, atlas))
        print(f"the shipped atlas: {seconds:.1f} s of CPU; {opening(atlas / 'report.html')}")
        records = list(atlas_sized(options.layers, options.budgets, options.seeds))
        for record in records:
            write_record(sweep, record)
        whole = cpu_seconds(partial(rebuild, sweep))
        boards = leaderboards(build_panels(records))
        page = cpu_seconds(partial(dashboard.render, "sweep", records, boards))
        print(
            f"{len(records):,} made-up jobs: {whole:.1f} s of CPU for every file, {page:.1f} s of "
            f"it for the page; {opening(sweep / 'report.html')}"
        )


if __name__ == "__main__":
    main()
