"""The real widget, served by Voila and driven in headless Chromium, on a run of a tiny model."""

import copy
import dataclasses
import re
import shutil
import subprocess
import sys
import time

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import sqlrl_lab as lab
from sqlrl_lab.models.tiny import tiny_model

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not BROWSER, reason="Install Chromium to test the dashboard in a browser.")
expect.set_options(timeout=120_000)

NOTEBOOK = 'import sqlrl_lab as lab\nlab.dashboard("run", lab.Text2SQL.demo())'


@pytest.fixture
def train(tmp_path):
    "Train, to a given step, a model that has learnt one query and answers every question with it."
    task, policy = lab.Text2SQL.demo(), lab.Policy.load(tiny_model(initializer_range=0.02), lora=None)
    one = copy.copy(task)
    one.train = [dataclasses.replace(problem, gold="SELECT 7") for problem in task.train[:40]]
    sft = lab.SFT(max_steps=40, prompts_per_step=2, learning_rate=1e-2, eval_steps=None, save_steps=100)
    lab.train(policy, one, sft, tmp_path / "warm", progress=False)
    grpo = lab.GRPO(prompts_per_step=2, num_generations=4, max_completion_length=12, temperature=0.5)
    return lambda steps: lab.train(policy, task, grpo.replace(max_steps=steps), tmp_path / "run", progress=False)


@pytest.fixture
def url(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NOTEBOOK)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python", "language": "python"}
    nbformat.write(notebook, tmp_path / "view.ipynb")
    command, log = (
        [sys.executable, "-m", "voila", "view.ipynb", "--no-browser", "--Voila.ip=127.0.0.1"],
        tmp_path / "log",
    )
    with log.open("w") as file, subprocess.Popen(command, cwd=tmp_path, stdout=file, stderr=file) as server:
        try:
            while not (found := re.search(r"running at:\s+(http://\S+)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield found[1]
        finally:
            server.terminate()


@pytest.fixture
def page(url):
    "A page that can reach nothing but that server."
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=BROWSER) as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.route(re.compile(f"^(?!{re.escape(url)})http"), lambda route: route.abort())
        page.set_default_timeout(120_000)
        yield page


def test_from_a_curve_to_a_differing_row(train, url, page):
    run = train(3)
    rollout = next(run.rollouts(step=2).query("status == 'mismatch'").itertuples())
    page.goto(url)

    page.locator('[data-chart="Reward"] .strip').nth(1).click()
    expect(page.locator("[name=first]")).to_have_value("2")
    page.locator("[name=status]").select_option("mismatch")
    page.locator("[name=text]").fill(rollout.question)
    page.keyboard.press("Enter")
    expect(page.locator(".item")).to_have_count(1)
    page.locator(".card", has_text="mismatch").first.click()
    expect(page.locator(".heading")).to_contain_text(rollout.question)
    expect(page.locator("tr.differs").first).to_be_visible()
    assert (
        page.locator("tr.differs td").first.evaluate("c => getComputedStyle(c).backgroundColor") != "rgba(0, 0, 0, 0)"
    )

    page.get_by_text("Shade tokens").click()
    expect(page.locator(".policy pre")).to_have_text(re.compile(re.escape(rollout.answer[:6])))
    expect(page.locator(".token").first).to_have_attribute("title", re.compile(r"\d%"))

    page.get_by_role("button", name="Playground").click()
    page.locator("textarea[name=reply]").fill(lab.Text2SQL.demo().test[0].gold)
    page.keyboard.press("Control+Enter")
    expect(page.locator(".chip")).to_have_text("match")

    page.get_by_role("button", name="Curves").click()
    train(5)
    expect(page.locator('[data-chart="Reward"] .strip')).to_have_count(5)
