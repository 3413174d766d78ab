"""How well the witness rule tells lucky queries from right ones.

    SQLRL_LAB_DATA=... python tests/bench/witnesses.py dev|train|bird [near] [held-out] [rewrites] [published]

The mistakes and rewrites here are made on sqlglot's tree, and share no code with the product's own near misses.
A lucky mistake that the witnesses let through counts as missed if a separate fuzzer finds a database that tells it from
gold, and as equivalent otherwise.
"""

import argparse
import json
import os
import random
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing, suppress
from pathlib import Path

from sqlglot import exp

from sqlrl_lab.sql.analysis import linked, parse, resolve
from sqlrl_lab.sql.execute import run
from sqlrl_lab.sql.sandbox import Sandbox
from sqlrl_lab.sql.schema import read_schema
from sqlrl_lab.sql.strict import agrees, rank
from sqlrl_lab.sql.text import quote
from sqlrl_lab.sql.verify import gold_facts, verify

COMPARISONS = exp.EQ, exp.NEQ, exp.GT, exp.GTE, exp.LT, exp.LTE


def questions(data, name):
    "The (gold, database) of each question, in the order of the prediction files."
    if name == "bird":
        rows, key, folder = data / "bird/dev.json", "SQL", data / "bird/dev_databases"
    else:
        rows = data / "spider" / {"dev": "dev.json", "train": "train_spider.json"}[name]
        key, folder = "query", data / "spider/database"
    return [(row[key], folder / row["db_id"] / f"{row['db_id']}.sqlite") for row in json.loads(rows.read_text())]


def published(data, name):
    "The predictions of each published file."
    if name == "bird":
        files = [json.loads(file.read_text()) for file in sorted((data / "predictions/bird_dev").glob("*.json"))]
        return [[file[str(i)].split("\t----- bird")[0] for i in range(len(file))] for file in files]
    files = sorted((data / "predictions/spider_dev").glob("*.txt")) if name == "dev" else []
    return [file.read_text().splitlines() for file in files]


def recast(node, kind):
    return kind(this=node.this.copy(), expression=node.expression.copy())


def changed(node, **args):
    node = node.copy()
    for key, value in args.items():
        node.set(key, value)
    return node


def near(node, schema):
    "The kinds of mistake that witnesses are chosen to expose: (kind, replacement for the node)."
    if other := {exp.GT: exp.GTE, exp.GTE: exp.GT, exp.LT: exp.LTE, exp.LTE: exp.LT}.get(type(node)):
        yield "boundary", recast(node, other)
    if other := {exp.GT: exp.LT, exp.GTE: exp.LTE, exp.LT: exp.GT, exp.LTE: exp.GTE}.get(type(node)):
        yield "comparison reversed", recast(node, other)
    if isinstance(node, exp.EQ | exp.NEQ) and not node.find_ancestor(exp.Join):
        yield "comparison reversed", recast(node, exp.NEQ if isinstance(node, exp.EQ) else exp.EQ)
    if isinstance(node, exp.And | exp.Or) and not node.find_ancestor(exp.Join):
        yield "AND for OR", recast(node, exp.Or if isinstance(node, exp.And) else exp.And)
        yield from (("condition dropped", side.copy()) for side in (node.this, node.expression))
    if isinstance(node, exp.Where | exp.Having) and not isinstance(node.this, exp.Connector):
        yield "condition dropped", None
    if other := {exp.Min: exp.Max, exp.Max: exp.Min, exp.Sum: exp.Avg, exp.Avg: exp.Sum}.get(type(node)):
        yield "aggregate swapped", other(this=node.this.copy())
    if isinstance(node, exp.Ordered):
        yield "sort reversed", changed(node, desc=not node.args.get("desc"), nulls_first=bool(node.args.get("desc")))
    if isinstance(node, exp.Literal) and node.is_int:
        yield "number off by one", exp.Literal.number(node.to_py() + 1)


def held_out(node, schema):
    "Kinds of mistake that played no part in choosing or tuning the witnesses."
    if isinstance(node, exp.Column) and (place := resolve(node, schema)):
        table = schema.table(place[0])
        alike = [c.name for c in table.columns if c.name != place[1] and c.type == table.column(place[1]).type]
        clause = node.find_ancestor(exp.Where, exp.Join, exp.Group, exp.Order, exp.Having, exp.Select)
        if alike:
            other = exp.to_identifier(random.Random(node.sql()).choice(alike), quoted=True)
            yield f"wrong column in {clause.key.upper()}", changed(node, this=other)
    if isinstance(node, exp.EQ) and node.expression.is_string:
        yield "wrong string", changed(node, expression=exp.Literal.string(node.expression.name + "s"))
    if isinstance(node, exp.Like):
        yield (
            "LIKE as equality",
            exp.EQ(this=node.this.copy(), expression=exp.Literal.string(node.expression.name.strip("%"))),
        )
    if isinstance(node, exp.Not):
        yield "NOT dropped", node.this.copy()
    if isinstance(node, exp.SetOperation):
        yield "set operation swapped", recast(node, exp.Intersect if isinstance(node, exp.Union) else exp.Union)
        yield "set operation dropped", node.this.copy()
    if isinstance(node, exp.Distinct):
        yield "DISTINCT dropped", node.expressions[0].copy() if node.expressions else None
    if isinstance(node, exp.Join) and not node.side:
        yield "LEFT for INNER", changed(node, side="LEFT", kind=None)
        yield "join condition dropped", changed(node, on=None)
    if isinstance(node, exp.Limit | exp.Order | exp.Group):
        yield f"{node.key.upper()} dropped", None
    if isinstance(node, exp.Select) and not node.parent and not node.args.get("limit"):
        yield "LIMIT added", node.limit(1)
    if isinstance(node, exp.Sum):
        yield "COUNT for SUM", exp.Count(this=node.this.copy())


def rewrites(node, schema):
    "Edits that never change what a query means."
    if node.parent is None:
        renamed = node.copy()
        aliases = {table.alias.lower() for table in renamed.find_all(exp.Table)} - {""}
        for name in renamed.find_all(exp.Identifier):
            if name.name.lower() in aliases and (name.arg_key == "table" or isinstance(name.parent, exp.TableAlias)):
                name.set("this", f"new_{name.name}")
        yield "aliases", renamed
        if (table := node.find(exp.Table)) and not node.ctes:
            wrapped = node.copy()
            wrapped.find(exp.Table).replace(exp.to_table("all_rows").as_(table.alias_or_name))
            yield "CTE", wrapped.with_("all_rows", as_=f"SELECT * FROM {quote(table.name)}", dialect="sqlite")
    if isinstance(node, exp.Connector | exp.EQ):
        yield "operands swapped", type(node)(this=exp.paren(node.expression), expression=exp.paren(node.this))
    if other := {exp.GT: exp.LTE, exp.LT: exp.GTE}.get(type(node)):
        yield "double negation", exp.paren(exp.not_(exp.paren(recast(node, other))))
    if isinstance(node, exp.Select) and len(joins := node.args.get("joins") or ()) == 1 and not joins[0].side:
        first, second, on = node.args["from_"].this, joins[0].this, joins[0].args.get("on")
        if not any(item.is_star for item in node.expressions):
            yield (
                "join order",
                changed(node, from_=exp.From(this=second.copy()), joins=[changed(joins[0], this=first.copy())]),
            )
            for kept, other in (first, second), (second, first):
                yield from (("IN for a key join", edit) for edit in semi_join(node, kept, other, on, schema))


def semi_join(select, kept, other, on, schema):
    "`select` with the table `other` moved into an IN, if it is joined by its primary key and only filters."
    if not isinstance(on, exp.EQ) or not isinstance(other, exp.Table) or not isinstance(kept, exp.Table):
        return
    if other.name.lower() == kept.name.lower() or len(list(select.find_all(exp.Select))) > 1:
        return
    table = schema.table(other.name)

    def theirs(node):
        return {place[0] == table.name for column in node.find_all(exp.Column) if (place := resolve(column, schema))}

    key, foreign = (on.this, on.expression) if theirs(on.this) == {True} else (on.expression, on.this)
    where = select.args.get("where")
    tests = [] if not where else list(where.this.flatten()) if isinstance(where.this, exp.And) else [where.this]
    rest = [*select.expressions, *filter(None, map(select.args.get, ("group", "having", "order"))), foreign]
    if resolve(key, schema) != (table.name, *table.primary_key) or any(True in theirs(part) for part in rest):
        return
    if all(len(theirs(test)) == 1 for test in tests):
        inner = exp.select(key.copy()).from_(other.copy()).where(*[t.copy() for t in tests if True in theirs(t)])
        outer = changed(select, from_=exp.From(this=kept.copy()), joins=None, where=None)
        yield outer.where(foreign.isin(query=inner), *[t.copy() for t in tests if False in theirs(t)])


def variants(gold, path, edits):
    "Each (kind, query) that one of `edits` makes of gold. Strings in double quotes become literals first."
    schema = read_schema(path)
    if not parse(gold):
        return
    tree = parse(gold).copy()
    for column in list(tree.find_all(exp.Column)):
        if f'"{column.name}"' in gold and not column.table and not resolve(column, schema):
            column.replace(exp.Literal.string(column.name))
    for i, node in enumerate(tree.walk()):
        for kind, replacement in edits(node, schema):
            edited = tree.copy()
            if i:
                list(edited.walk())[i].replace(replacement)
            yield kind, (edited if i else replacement).sql("sqlite")


def fuzzed(gold, pred, path, tries=400):
    """Random databases that keep the declared keys, types and constraints, and have NULLs only where the real one does.

    Unlike witnesses, they keep nothing else of the real data, and hold the literals of both queries.
    """
    schema, rng = read_schema(path), random.Random(0)
    names = linked(gold, schema).tables | linked(pred, schema).tables
    tables = [table for table in schema.tables if table.name in names]
    pools, parents = defaultdict(list), {}
    for table in tables:
        for key in table.foreign_keys:
            parents.update(
                {(table.name, a): (key.table, b) for a, b in zip(key.columns, key.references) if key.table in names}
            )
        for column in table.columns:
            values = run(f"SELECT DISTINCT {quote(column.name)} FROM {quote(table.name)} LIMIT 8", path).rows
            pools[table.name, column.name] = [value for (value,) in values] or [1, 2, 3]
    planted, sizes = defaultdict(list), [1, 2, 3, 5, 8, 14]
    for sql in gold, pred:
        for test in parse(sql).find_all(*COMPARISONS, exp.Like, exp.Between, exp.In):
            places = [place for column in test.find_all(exp.Column) if (place := resolve(column, schema))]
            values = [c.name for c in test.find_all(exp.Column) if not resolve(c, schema)]
            for literal in test.find_all(exp.Literal):
                if literal.is_string:
                    values += [literal.name.replace("%", filler) for filler in ("", "q")]
                else:
                    values += [
                        literal.to_py() + step if literal.is_int else float(literal.name) + step for step in (-1, 0, 1)
                    ]
                    sizes += [2 * literal.to_py()] * (
                        literal.is_int and bool(test.find(exp.Count)) and literal.to_py() < 300
                    )
            for place in places:
                planted[parents.get(place, place)] += values
                if isinstance(test, exp.EQ) and len(places) == 2 and not set(places) & set(parents):
                    planted[place] += pools[places[0]][:3]
    for _ in range(tries):
        with closing(sqlite3.connect(":memory:")) as connection:
            narrow = {place: rng.choices(pool, k=rng.randint(1, 8)) + planted[place] for place, pool in pools.items()}
            for table in tables:
                connection.execute(table.sql)
            for table in sorted(tables, key=lambda table: sum(place[0] == table.name for place in parents)):
                columns = []
                for column in table.columns:
                    pool = narrow[table.name, column.name]
                    if parent := parents.get((table.name, column.name)):
                        pool = [
                            v for (v,) in connection.execute(f"SELECT {quote(parent[1])} FROM {quote(parent[0])}")
                        ] or pool
                    elif table.primary_key == (column.name,):
                        pool = pool + list(range(rng.choice(sizes)))
                    columns.append(pool)
                for _ in range(rng.choice(sizes)):
                    with suppress(sqlite3.IntegrityError):
                        connection.execute(
                            f"INSERT INTO {quote(table.name)} VALUES ({', '.join('?' * len(columns))})",
                            [rng.choice(pool) for pool in columns],
                        )
            joins = (
                f"SELECT 1 FROM {quote(a)} WHERE {quote(b)} NOT IN (SELECT {quote(d)} FROM {quote(c)})"
                for (a, b), (c, d) in parents.items()
            )
            if not any(connection.execute(sql).fetchone() for sql in joins):
                yield Sandbox(connection).run


def differs(gold, pred, path):
    "Does the fuzzer find a database on which gold cuts no tie, and `pred` fails the strict rule?"
    for execute in fuzzed(gold, pred, path):
        got, wanted = execute(pred), execute(gold)
        if got.status == wanted.status == "ok" and not agrees(got, wanted, gold, execute):
            ranking = rank(gold, wanted, execute)
            if not (ranking and ranking.cuts_tie):
                return True
    return False


def share(part, whole):
    return f"{part} of {whole} ({part / max(whole, 1):.1%})"


def mistakes(golds, edits, show):
    counts, found = defaultdict(Counter), 0
    for gold, path in golds:
        for kind, pred in variants(gold, path, edits):
            verdict = verify(pred, gold, path, "witness")
            outcome = "caught" if verdict.lucky else "not lucky"
            if verdict.match:
                outcome = "missed" if differs(gold, pred, path) else "equivalent"
                if show and outcome == "missed":
                    print(f"{kind}, {path.stem}\n  {gold}\n  {pred}")
            counts[kind][outcome] += 1
            found += verdict.lucky and differs(gold, pred, path)
    for kind, n in [*sorted(counts.items()), ("ALL", sum(counts.values(), Counter()))]:
        caught = share(n["caught"], n["caught"] + n["missed"])
        lucky = n.total() - n["not lucky"]
        print(f"  {kind:26} made {n.total():5}  lucky {lucky:4}  equivalent {n['equivalent']:3}  caught {caught}")
    print(f"  the fuzzer also finds {share(found, n['caught'])} of those caught")


def rejections(title, triples, show):
    passed = rejected = trivial = 0
    for pred, gold, path in triples:
        verdict = verify(pred, gold, path, "witness")
        passed, rejected = passed + (verdict.match or verdict.lucky), rejected + verdict.lucky
        trivial += verdict.lucky and gold_facts(gold, path).trivial
        if show and verdict.lucky:
            print(f"{path.stem}\n  {gold}\n  {pred}")
    print(f"{title} that pass strict: rejected {share(rejected, passed)}, {trivial} with a trivial gold result")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("split", choices=["dev", "train", "bird"])
    parser.add_argument("parts", nargs="*", default=["near", "held-out", "rewrites", "published"])
    parser.add_argument("--every", type=int, default=1, help="take every n-th distinct gold")
    parser.add_argument("--start", type=int, default=0, help="the first gold to take")
    parser.add_argument("--show", action="store_true", help="print the misses and the rejections")
    args, data = parser.parse_args(), Path(os.environ["SQLRL_LAB_DATA"])
    asked = questions(data, args.split)
    golds = [pair for pair in dict.fromkeys(asked) if pair[1].exists()][args.start :: args.every]
    print(f"{args.split}: {len(golds)} distinct golds")
    for part, edits in ("near", near), ("held-out", held_out):
        if part in args.parts:
            print(part)
            mistakes(golds, edits, args.show)
    if "rewrites" in args.parts:
        made = ((pred, gold, path) for gold, path in golds for _, pred in variants(gold, path, rewrites))
        rejections("equivalent rewrites", made, args.show)
    if "published" in args.parts and (files := published(data, args.split)):
        given = ((pred, *pair) for file in files for pred, pair in zip(file, asked) if pair[1].exists())
        rejections("published predictions", given, args.show)


if __name__ == "__main__":
    main()
