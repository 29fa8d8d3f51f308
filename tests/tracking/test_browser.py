"""MLflow's UI and the HTML report, in Chromium."""

import re
import shutil
import signal
import socket
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from sklearn.datasets import load_digits

import pipeline
from pipeline.data.readers.builtin_datasets import load_bundled_dataset
from pipeline.search.ranking import Ranking
from pipeline.store.paths import compute_sweep_id
from pipeline.store.store import Store
from pipeline.tracking import saved_views
from pipeline.tracking.tracking_target import TrackingTarget
from tests.support import start_cli_process, use_stub_trainer, wait_for_exit

pytestmark = pytest.mark.slow
SWEEP_NAME = "<script>alert(1)</script> $x^$ [a](b)"
CLASS_NAMES = np.array(["<script>alert(2)</script>", "$x^$", "=1+1", *"defghij"])
TIMEOUT_MILLISECONDS = 120_000  # only ends a hang
expect.set_options(timeout=TIMEOUT_MILLISECONDS)


class ServedStore(NamedTuple):
    directory: Path
    links: dict[str, str]  # the URLs that `densesweep ui` printed for the main sweep, by label
    result: Any  # of the main sweep, named SWEEP_NAME
    table_results: dict[str, Any]  # of two sweeps on tables: "imbalanced" and "regression"


@pytest.fixture(scope="module")
def browser():
    if not (chromium_path := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        offline_flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=chromium_path, args=offline_flags)


def run_main_sweep(directory, *overrides):
    """Sweep digits under names that need escaping, then confirm and rerun the winner. Return the sweep's result."""
    digits, data_path = load_bundled_dataset("digits"), directory / "digits.npz"
    np.savez(data_path, x=digits["x_train"], y=CLASS_NAMES[digits["y_train"]])
    data_overrides = "data=npz", f"data.path={data_path}", "data.folds=1"
    sweep_overrides = f"sweep.name={SWEEP_NAME}", "sweep.trials=8", "sweep.pruner=none"
    result = pipeline.sweep(*data_overrides, *sweep_overrides, *overrides, quiet=True)
    pipeline.confirm(SWEEP_NAME, *overrides, top=1, repeats=2, quiet=True)
    pipeline.rerun(SWEEP_NAME, *overrides, quiet=True)
    return result


def run_table_sweep(data_path, compute_target, *overrides):
    """Sweep a table of 32 pixels of each digit, whose target is `compute_target` of the digits. Return the result."""
    digits = load_digits(as_frame=True).frame.sample(frac=1, random_state=0)
    digits.iloc[:, 16:48].assign(y=compute_target(digits["target"])).to_csv(data_path, index=False)
    data_overrides = "data=table", f"data.path={data_path}", "data.target=y", "data.folds=3"
    return pipeline.sweep(*data_overrides, "model.width=32", "train.stop_epoch=20", *overrides, quiet=True)


@pytest.fixture(scope="module")
def served_store(browser, tmp_path_factory):
    """Serve a store of three sweeps with `densesweep ui`, after moving it and with the requested port in use."""
    directory = tmp_path_factory.mktemp("served")
    overrides = f"store.dir={directory}/original", "launcher=inline"
    with use_stub_trainer():
        result = run_main_sweep(directory, *overrides)
        regression_result = run_table_sweep(
            directory / "regression.csv", lambda digits: digits / 3, "sweep.trials=2", "sweep.ensemble=1", *overrides
        )
    # Trained by TensorFlow: the stub's trials are too similar for their ensemble to win.
    imbalanced_result = run_table_sweep(
        directory / "imbalanced.csv", lambda digits: digits.isin([3, 8]), "sweep.trials=4", *overrides
    )
    store_directory = (directory / "original").rename(directory / "moved here")
    with socket.create_server(("127.0.0.1", 0)) as occupying_socket:
        occupied_port = occupying_socket.getsockname()[1]
        process = start_cli_process("ui", SWEEP_NAME, f"--port={occupied_port}", store=store_directory)
        lines = [process.stdout.readline() for _ in range(5)]
    try:
        links = {label: url.strip() for label, _, url in (line.partition(":") for line in lines)}
        assert f":{occupied_port}/" not in links["Trials"]
        yield ServedStore(
            store_directory, links, result, {"imbalanced": imbalanced_result, "regression": regression_result}
        )
    finally:
        process.send_signal(signal.SIGINT)
        wait_for_exit(process, 130)


@pytest.fixture
def page(browser):
    """Return a page of a laptop's size. The test fails if a script opens a dialog on it."""
    page, dialogs = browser.new_page(viewport={"width": 1440, "height": 900}), []
    page.context.set_default_timeout(TIMEOUT_MILLISECONDS)
    page.on("dialog", lambda dialog: dialogs.append(dialog.dismiss()))
    yield page
    page.close()
    assert not dialogs


def assert_fully_visible(locator):
    """Assert that `locator` is within the viewport, and that neither it nor a descendant is truncated."""
    expect(locator).to_be_in_viewport(ratio=0.99)
    is_truncated = "root => [root, ...root.querySelectorAll('*')].some(node => node.scrollWidth > node.clientWidth + 1)"
    assert not locator.evaluate(is_truncated), locator.inner_text()


def locate_first_row(page):
    return page.locator('.ag-row[row-index="0"]')


def test_trials_view_is_ranked_with_winner_marked_and_columns_visible(page, served_store):
    result = served_store.result
    page.goto(served_store.links["Trials"])
    expect(locate_first_row(page).get_by_role("link")).to_contain_text(f"★ winner: #{result.best.number} ")
    for column in ("final/val_loss", "final/test_accuracy", *result.best.params):
        assert_fully_visible(page.get_by_role("columnheader").get_by_text(column, exact=True))
    trial_links = page.locator(".ag-row").get_by_role("link", name="#")
    expect(trial_links).to_have_count(8)
    links_from_top = sorted(trial_links.all(), key=lambda link: link.bounding_box()["y"])
    trial_numbers = [int(re.search(r"#(\d+)", link.inner_text())[1]) for link in links_from_top]
    assert trial_numbers == list(result.trials.sort_values("final/val_loss").index)


@pytest.mark.parametrize(
    ("sweep_label", "expected_winner", "score_names"),
    [
        ("imbalanced", "ensemble", ["val_loss", "test_balanced_accuracy"]),
        ("regression", "#", ["val_rmse", "test_rmse"]),
    ],
)
def test_trial_names_with_many_hyperparameters_are_fully_visible(
    page, served_store, sweep_label, expected_winner, score_names
):
    store, result = Store(served_store.directory), served_store.table_results[sweep_label]
    ranking = Ranking.from_store(store, compute_sweep_id(result.sweep))
    url_fragment = saved_views.build_ui_links(ranking, TrackingTarget(store, None))["Trials"]
    page.goto(served_store.links["Trials"].partition("#")[0] + url_fragment)
    winner_link = locate_first_row(page).get_by_role("link")
    expect(winner_link).to_contain_text(f"★ winner: {expected_winner}")
    assert result.best.run_id in winner_link.get_attribute("href")
    for run_link in page.locator(".ag-row").get_by_role("link").all():
        assert_fully_visible(run_link)
    for score_name in score_names:
        assert_fully_visible(page.get_by_role("columnheader").get_by_text(f"final/{score_name}", exact=True))


def test_sweeps_view_links_to_sweep_and_its_reruns_and_confirmations(page, served_store):
    page.goto(served_store.links["Sweeps"])
    expect(page.locator(".ag-row").get_by_role("link")).to_have_text([SWEEP_NAME])
    winner_cell = locate_first_row(page).locator('[col-id="tags.`winner`"]')
    expect(winner_cell).to_contain_text(f"#{served_store.result.best.number} ")
    locate_first_row(page).get_by_role("link").click()
    expect(page.get_by_text("fresh seeds and validation splits")).to_be_attached()
    with page.expect_popup() as popup:
        page.get_by_role("link", name="Reruns").click()
    run_links = popup.value.locator(".ag-row").get_by_role("link")
    expect(run_links).to_contain_text(["rerun of", "repeat", "repeat"], ignore_case=True)


def test_charts_view_has_parallel_coordinates_and_learning_curves(page, served_store):
    page.goto(served_store.links["Charts"])
    expect(page.get_by_text("Parallel coordinates of all 8 trials")).to_be_visible()
    expect(page.locator(".parcoords .dimension")).to_have_count(5)
    traces = page.locator(".js-plotly-plot").first.locator(".scatterlayer .trace")
    expect(traces).to_have_count(8 * 2 * 2)  # trials, times training and validation, times raw and smoothed


def test_top_five_link_compares_five_runs(page, served_store):
    page.goto(served_store.links["Top five"])
    expect(page.get_by_text("Comparing 5 Runs")).to_be_visible()
    expect(page.get_by_role("link", name=served_store.result.best.run_id)).to_be_visible()


def test_sweep_page_links_to_report_and_trial_page_shows_command_and_plot(page, served_store):
    result = served_store.result
    page.goto(served_store.links["Trials"])
    page.wait_for_url(lambda url: "token=" not in url)  # the login page redirects
    runs_url = page.url.partition("?")[0]
    page.goto(f"{runs_url}/{result.run_id}")
    expect(page.get_by_text(f"Trial {result.best.number} wins")).to_be_visible()
    page.goto(runs_url.partition("#")[0] + page.get_by_role("link", name="Report").get_attribute("href"))
    expect(page.frame_locator("iframe").locator("h1")).to_have_text(SWEEP_NAME)
    page.goto(f"{runs_url}/{result.best.run_id}")
    expect(page.get_by_text(f"rerun {result.best.run_id}")).to_contain_text("moved here")
    page.goto(f"{runs_url}/{result.best.run_id}/artifacts/curves.png")
    page.wait_for_function("[...document.images].some(image => image.naturalWidth === 990)")


def test_report_works_offline_escapes_class_names_and_sorts_trials(page, served_store):
    result, request_urls = served_store.result, []
    page.on("request", lambda request: request_urls.append(request.url))
    page.goto((served_store.directory / result.report.relative_to(result.report.parents[3])).as_uri())
    assert [url.partition(":")[0] for url in request_urls if not url.startswith("data:")] == ["file"]
    assert set(page.locator("#classes td:first-child").all_text_contents()) == set(CLASS_NAMES)
    page.locator("#trials th", has_text="learning_rate").click()
    trial_numbers = [int(text) for text in page.locator("#trials td:first-child").all_text_contents()]
    assert trial_numbers == list(result.trials.sort_values("optimizer.learning_rate").index)
