"Limits, faults and files."

import gc
import multiprocessing
import platform
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from sqlrl_lab.core.errors import ConfigError, DataError
from sqlrl_lab.core.settings import settings
from sqlrl_lab.sql import execute, sandbox
from sqlrl_lab.sql.execute import run
from sqlrl_lab.sql.schema import examples, read_schema
from sqlrl_lab.sql.verify import verify

PETS = "CREATE TABLE pet (id INTEGER PRIMARY KEY, name TEXT); INSERT INTO pet VALUES (1, 'Rex'), (2, 'Tom');"
COUNT = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r)"


def make(path, script=PETS):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


@pytest.fixture
def db(tmp_path):
    return make(tmp_path / "my pets #1?%41.sqlite")


@pytest.fixture
def limits(monkeypatch):
    def change(**values):
        for name, value in values.items():
            monkeypatch.setenv(f"SQLRL_LAB_{name.upper()}", str(value))
        settings.cache_clear()

    yield change
    monkeypatch.undo()
    settings.cache_clear()


@pytest.mark.parametrize(
    ("sql", "status"),
    [
        ("\ufeff /* a */ -- b\n select 1 ;; ", "ok"),
        ("SELECT 1; -- done", "ok"),
        ("VALUES (1)", "ok"),
        ("SELECT value FROM json_each('[1]')", "ok"),
        ("", "error"),
        ("SELECT ?", "error"),
        ("SELECT '\0'", "error"),
        ("SELECT '\ud800'", "error"),
        ("SELECT " + "(" * 5000, "error"),
        ("SELECT abs(-9223372036854775808)", "error"),
        ("SELECT " + "1" * 200_000, "too_large"),
        ("SELECT 1; SELECT 2", "refused"),
        ("/**/vacuum INTO 'copy.sqlite'", "refused"),
        ("CREATE TEMP TABLE t (a)", "refused"),
        ("PRAGMA query_only = OFF", "refused"),
        ("BEGIN", "refused"),
        ("WITH a AS (SELECT 1) UPDATE pet SET name = 'x' RETURNING *", "refused"),
        ("SELECT load_extension('none')", "refused"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_statuses(db, sql, status, monkeypatch):
    monkeypatch.chdir(db.parent)
    result = run(sql, db)
    assert result.status == status and bool(result.error) == (status != "ok")
    assert list(db.parent.iterdir()) == [db]


def test_each_limit_stops_an_endless_query(db, limits, monkeypatch):
    limits(max_rows=500)
    assert "500 rows" in run(f"{COUNT} SELECT n FROM r", db).error
    assert "larger than 64 MB" in run(f"{COUNT} SELECT zeroblob(500000) FROM r", db).error
    monkeypatch.setattr(sandbox, "MAX_WORK_BYTES", 32 << 20)
    assert "to work in" in run(f"{COUNT} SELECT hex(zeroblob(5000)) || n FROM r ORDER BY 1", db).error
    limits(query_timeout=0.05)
    assert run(f"{COUNT} SELECT max(n) FROM r", db).status == "timeout"
    assert run("SELECT count(*) FROM pet", db).rows == [(2,)]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Other allocators keep memory in other ways.")
def test_the_memory_of_a_stopped_sort_is_given_back(db, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_WORK_BYTES", 64 << 20)
    before = psutil.Process().memory_info().rss
    for i in range(3):
        assert run(f"{COUNT} SELECT hex(zeroblob(100)), n + {i} FROM r ORDER BY 2", db).status == "too_large"
    assert psutil.Process().memory_info().rss - before < 16 << 20


def test_ctrl_c_is_not_a_verdict(db, limits):
    limits(query_timeout=0.5)
    endless = f"{COUNT} SELECT max(n) FROM r"
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            verify(endless, "SELECT 1", db)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert verify(endless, "SELECT 1", db).status == "timeout"


def test_random_repeats_and_the_clock_does_not(db, monkeypatch):
    shuffled, now = "SELECT random() FROM pet", "SELECT julianday('now')"
    first, then = run(shuffled, db), run(now, db)
    assert execute.run_afresh(shuffled, execute.database(db)).rows == first.rows and len(set(first.rows)) == 2
    monkeypatch.setattr(execute.time, "time", lambda: 1e12)
    assert run(shuffled, db) is first and run(now, db) is not then


def test_what_is_no_database_is_named_and_left_alone(tmp_path):
    (tmp_path / "table.csv").write_text("id,name\n" * 100)
    for name, cause in {"none.db": "no database", "": "not a file", "table.csv": "not a database"}.items():
        with pytest.raises(DataError, match=cause):
            verify("SELECT 1", "SELECT 1", tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["table.csv"]


def test_bad_arguments(db):
    with pytest.raises(ConfigError, match="Did you mean 'witness'"):
        verify("SELECT 1", "SELECT 1", db, "witnes")
    with pytest.raises(ConfigError, match="must be text"):
        verify(None, "SELECT 1", db)
    with pytest.raises(ConfigError, match="Did you mean 'name'"):
        examples(db, "pet", "nmae")


def test_a_damaged_file_is_not_charged_to_the_query(db):
    db.write_bytes(db.read_bytes()[:4096] + b"\xff" * 4096)
    with pytest.raises(DataError, match="malformed"):
        verify("SELECT * FROM pet", "SELECT 1", db)


def test_a_changed_or_replaced_file_is_noticed(db):
    for name in "ABCDE":
        make(db, f"PRAGMA synchronous = OFF; UPDATE pet SET name = '{name}'")
        assert run("SELECT max(name) FROM pet", db).rows == [(name,)]
    assert read_schema(db).table("pet")
    make(db.with_name("new"), "CREATE TABLE toy (a)").replace(db)
    assert run("SELECT max(name) FROM pet", db).status == "error" and read_schema(db).table("toy")


def test_wal_mode_at_rest_and_in_use(tmp_path):
    path = make(tmp_path / "wal.sqlite", "PRAGMA journal_mode = WAL;" + PETS)
    tmp_path.chmod(0o555)
    assert run("SELECT count(*) FROM pet", path).rows == [(2,)] and list(tmp_path.iterdir()) == [path]
    tmp_path.chmod(0o755)
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        for count in 3, 4:
            writer.execute("INSERT INTO pet (name) VALUES ('Kit')")
            assert run("SELECT count(*) FROM pet", path).rows == [(count,)]


def test_a_large_value_in_the_data_spoils_only_queries_that_read_it(tmp_path):
    path = make(
        tmp_path / "photos.db", "CREATE TABLE p (n INT, photo); INSERT INTO p VALUES (1, zeroblob(2e6)), (5, 0)"
    )
    assert run("SELECT photo FROM p", path).status == "too_large"
    assert verify("SELECT n FROM p WHERE n >= 3", "SELECT n FROM p WHERE n > 3", path, "witness").lucky


def _add(path, n):
    return run(f"SELECT count(*) + {n} FROM pet", path).rows[0][0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forks_share_a_bounded_pool(db, tmp_path):
    paths = [tmp_path / f"{i}.db" for i in range(2 * execute.MAX_IDLE)]
    for path in paths:
        path.write_bytes(db.read_bytes())
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(_add, [db] * 360 + paths * 10, range(1000))) == list(range(2, 1002))
    assert sum(str(tmp_path) in file.path for file in psutil.Process().open_files()) <= execute.MAX_IDLE
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.starmap(_add, [(db, -1), (db, -2)]) == [1, 0]
    assert _add(db, -3) == -1


def test_ten_thousand_bad_queries_leave_no_trace(db, limits):
    limits(query_timeout=0.001, max_rows=100)
    bad = {
        "SELEC {}": {"error"},
        "SELECT c{} FROM pet": {"error", "timeout"},
        "DROP TABLE pet -- {}": {"refused"},
        "SELECT {}; DELETE FROM pet": {"refused", "timeout"},
        "WITH a AS (SELECT {}) DELETE FROM pet": {"refused", "timeout"},
        f"ATTACH '{db.parent}/{{}}.db' AS other": {"refused"},
        "SELECT zeroblob(900000000 + {})": {"too_large", "timeout"},
        COUNT + " SELECT n + {} FROM r": {"too_large", "timeout"},
        COUNT + " SELECT max(n) + {} FROM r": {"timeout"},
        COUNT + " SELECT n + {} FROM r ORDER BY 1 DESC": {"timeout"},
    }
    process = psutil.Process()

    def state_after(rounds):
        for i in rounds:
            assert all(run(sql.format(i), db).status in statuses for sql, statuses in bad.items())
        gc.collect()
        same = (
            db.read_bytes(),
            list(db.parent.iterdir()),
            threading.active_count(),
            process.num_threads(),
            process.num_fds(),
        )
        return same, process.memory_info().rss

    (before, memory), (after, later) = state_after(range(300)), state_after(range(300, 1300))
    assert after == before and later - memory < 2 << 20


def test_large_results_do_not_push_out_small_ones(db):
    small = run("SELECT 7", db)
    for n in range(12):
        large = run(f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT {n} FROM n LIMIT 50000) SELECT i FROM n", db)
        assert len(large.rows) == 50000
    assert run("SELECT 7", db) is small
