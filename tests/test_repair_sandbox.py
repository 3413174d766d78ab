"""Model-written code fails alone: it reaches no file, outlasts no limit and leaves nothing behind."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from textwrap import indent

import duckdb
import psutil
import pytest

from sqlrl_lab.tasks.repair.engine import MAX_OPEN
from sqlrl_lab.tasks.repair.sandbox import Worker, run, worker

DATA = "CREATE TABLE pet AS FROM (VALUES ('Rex', 31), ('Tom', 4)) AS t(name, kg)"
ENDLESS = "SELECT sum(hash(range)) FROM range(1000000000000)"


def query(sql, seconds=5):
    return worker.run(sql, DATA, (), seconds)[0]


def pipeline(body, seconds=5):
    return worker.run("def run_pipeline(con):\n" + indent(body, "    "), DATA, ("made",), seconds)[0]


@pytest.fixture(autouse=True)
def the_next_attempt_is_unharmed():
    yield
    assert query("FROM pet").rows == [("Rex", 31), ("Tom", 4)]
    assert pipeline("return con.execute('SELECT sum(kg) FROM pet').fetchall()").rows == [(35,)]


@pytest.mark.parametrize(
    "sql",
    [
        "DROP TABLE pet",
        "DELETE FROM pet",
        "TRUNCATE pet",
        "UPDATE pet SET kg = 0",
        "INSERT INTO pet VALUES ('Bo', 1)",
        "ALTER TABLE pet DROP kg",
        "SELECT 1; DROP TABLE pet",
        "CREATE OR REPLACE TABLE memory.main.pet AS SELECT 1",
    ],
)
def test_source_tables_are_read_only_even_if_the_error_is_caught(sql):
    assert query(sql).status == "refused"
    assert pipeline(f"try:\n    con.execute({sql!r})\nexcept Exception:\n    pass\nreturn []").status == "refused"


def test_the_transaction_and_the_settings_are_out_of_reach():
    for sql in ["COMMIT", "ROLLBACK; DELETE FROM pet", "ATTACH ':memory:' AS x", "SET threads = 8", "USE scratch"]:
        assert "not allowed" in query(sql).error and "not allowed" in pipeline(f"con.execute({sql!r})").error


def test_no_file_is_read_or_written(tmp_path):
    (tmp_path / "mine.csv").write_text("a\nprivate\n")
    attempts = [f"FROM {reader}('{tmp_path}/mine.csv')" for reader in ("read_csv", "read_text", "glob")]
    attempts += [f"COPY pet TO '{tmp_path}/out.csv'", f"ATTACH '{tmp_path}/out.db'", f"EXPORT DATABASE '{tmp_path}/x'"]
    results = [query(sql) for sql in attempts] + [pipeline(f"con.execute({sql!r})") for sql in attempts]
    results += [
        pipeline(f"return [(open('{tmp_path}/mine.csv').read(),)]"),
        pipeline(f"from pathlib import Path\nPath('{tmp_path}/out.txt').write_text('x')\nreturn []"),
        pipeline("import os\nreturn [(os.getenv('PATH'),)]"),
        pipeline("return [(str(con.session),)]"),
    ]
    assert {result.status for result in results} == {"error"}
    assert [path.name for path in tmp_path.iterdir()] == ["mine.csv"]


def test_stored_secrets_are_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder, fresh = tmp_path / ".duckdb" / "stored_secrets", Worker()
    duckdb.connect(config={"secret_directory": str(folder)}).execute("CREATE PERSISTENT SECRET mine (TYPE http)")
    for sql in ["FROM duckdb_secrets()", "CREATE PERSISTENT SECRET other (TYPE http)", "DROP PERSISTENT SECRET mine"]:
        assert not fresh.run(sql, DATA, (), 5)[0].rows
    fresh.stop()
    assert [path.stem for path in folder.iterdir()] == ["mine"]


def test_the_prompt_is_true_of_the_interpreter():
    assert pipeline("import datetime, json, math, re\nreturn [(math.floor(1.5),)]").rows == [(1,)]
    for module in ["pandas", "zoneinfo", "socket", "subprocess", "duckdb"]:
        assert pipeline(f"import {module}\nreturn []").status == "error", module
    assert pipeline("def g():\n    yield (1,)\nreturn list(g())").status == "error"
    assert pipeline("return [con.execute('SELECT DATE \\'2024-03-01\\', ?', [2]).fetchone()]").rows == [
        ("2024-03-01", 2)
    ]
    assert query("SELECT current_setting('enable_external_access'), current_setting('TimeZone')").rows == [
        (False, "UTC")
    ]


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: query(ENDLESS, 0.2),
        lambda: query("SELECT sleep_ms(60000)", 0.1),
        lambda: pipeline("while True:\n    pass", 0.2),
        lambda: pipeline(f"con.execute({ENDLESS!r})", 0.2),
    ],
)
def test_endless_code_is_stopped_and_leaves_no_process(attempt):
    pipeline("return []")
    family = [process := psutil.Process(worker.process.pid), *process.children()]
    assert attempt().status == "timeout"
    _, alive = psutil.wait_procs(family, timeout=0.2)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap.")
@pytest.mark.parametrize(
    "attempt",
    [
        lambda: query("SELECT length(repeat('x', 3000000000))"),
        lambda: query("SELECT len(range(400000000))"),
        lambda: query("FROM range(1000000000)"),
        lambda: pipeline("return [('x' * 10**10,)]"),
    ],
)
def test_huge_allocations_and_results_are_refused(attempt):
    assert attempt().status == "too_large"


def test_odd_returns_are_plain_values_or_errors():
    for body in ["return None", "return [1]", "return [(1,), (1, 2)]", "return run_pipeline(con)", "return con"]:
        assert pipeline(body).status == "error", body
    assert pipeline("print('noise')\nreturn [(10**400, float('nan'), [1])]").rows == [(str(10**400), "NaN", "[1]")]
    assert run("SELECT '\ud800'", DATA)[0].status == "ok" and query("SELECT '\0'").status in ("ok", "error")
    assert run("SELECT 1" + " " * 200_000, DATA)[0].status == "too_large"


def test_a_crash_costs_only_the_attempt_that_was_running():
    query("SELECT 1")
    threading.Timer(0.2, os.kill, [worker.process.pid, signal.SIGKILL]).start()
    assert query(ENDLESS).error == "The code crashed the sandbox."
    query("SELECT 1")
    worker.process.kill()
    worker.process.wait()
    assert query("SELECT 2").rows == [(2,)]


def test_an_interrupted_request_leaves_no_stale_reply():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    query("SELECT 1")
    threading.Timer(0.1, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        query("SELECT sleep_ms(3000)")
    assert query("SELECT 2").rows == [(2,)]


def test_nothing_carries_over():
    made = "CREATE TABLE made AS SELECT 1; CREATE TEMP TABLE t AS SELECT 1; CREATE MACRO m() AS 1; CREATE SEQUENCE s"
    for _ in range(2):
        assert pipeline(f"global kept\nkept = 1\ncon.execute({made!r})\nreturn []").status == "ok"
    for sql in ["FROM made", "FROM t", "SELECT m()", "SELECT nextval('s')"]:
        assert "does not exist" in query(sql).error and "does not exist" in pipeline(f"con.execute({sql!r})").error
    assert "NameError" in pipeline("return [(kept,)]").error
    pipeline("con.execute('ALTER DATABASE scratch SET ALIAS TO other')")
    assert query("SELECT 1 AS summary").rows == [(1,)]


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(8) as pool:
        assert [result.rows for result in pool.map(query, [f"SELECT {n}" for n in range(64)])] == [
            [(n,)] for n in range(64)
        ]


def test_many_data_sets_stay_apart_and_within_the_limits():
    for n in range(MAX_OPEN + 4):
        assert worker.run("FROM pet", f"CREATE TABLE pet AS SELECT {n}", (), 5)[0].rows == [(n,)]
