"""A cleaner that knows only the text an agent is shown. It shares no code with the task."""

import csv
import re
from contextlib import suppress
from datetime import datetime
from difflib import get_close_matches


def read(text):
    "The rule of each column, and the rows by id."
    head, body = text.split("\n\n")
    rules = dict(line.split(": ", 1) for line in head.splitlines()[1:])
    return rules, {int(row.pop("row")): row for row in csv.DictReader(body.splitlines()[:-1], delimiter="|")}


def _date(cell):
    for form in ("%Y-%m-%d", "%Y/%m/%d", "%d %b %Y", "%b %d, %Y"):
        with suppress(ValueError):
            return datetime.strptime(cell, form).date().isoformat()
    return ""


def _right(rule, cell, row, rows):
    "What `cell` should be, given the cells to its left in `row`, which are clean."
    cell = " ".join(cell.split())
    if found := re.fullmatch(r"one of (.*)", rule):
        words = {word.lower(): word for word in found[1].split(", ")}
        [only] = get_close_matches(cell.lower(), words, cutoff=0.7)
        return words[only]
    if found := re.fullmatch(r"(\d+) to (\d+)", rule):
        return str(abs(int(cell))) if int(found[1]) <= abs(int(cell)) <= int(found[2]) else ""
    if found := re.fullmatch(r"computed as (\w+) (.) (\w+)", rule):
        left, right = int(row[found[1]]), int(row[found[3]])
        return str(left * right if found[2] == "*" else left - right)
    if found := re.fullmatch(r"computed from (\w+): (.*)", rule):
        return dict(pair.split() for pair in found[2].split(", "))[row[found[1]]]
    if found := re.fullmatch(r"the (\w+) of another row, or empty", rule):
        return cell if any(other[found[1]] == cell for other in rows.values()) else ""
    if "YYYY-MM-DD" in rule:
        return _date(cell)
    if "7 digits" in rule:
        digits = re.sub(r"\D", "", cell)
        return f"{digits[:3]}-{digits[3:]}" if len(digits) == 7 else ""
    if "user@host.org" in rule:
        found = re.fullmatch(r"(\w+)(?:@+| at )(\w+)[.,](\w+)", cell.lower())
        return f"{found[1]}@{found[2]}.{found[3]}" if found else ""
    assert rule in ("an id, always right", "first and last name, one space between")
    return cell


def calls(text):
    "Each as a tool's name and its arguments."
    (rules, rows), seen = read(text), []
    for at, row in rows.items():
        if row in seen:
            yield "delete", {"row": at}
            continue
        seen.append(row)
        clean = {}
        for name, rule in rules.items():
            clean[name] = _right(rule, row[name], clean, rows)
            if (found := re.search(r"after (\w+) \(if it is before, swap", rule)) and "" < clean[name] < clean[
                found[1]
            ]:
                clean[name], clean[found[1]] = clean[found[1]], clean[name]
        yield from (("fix", {"row": at, "column": n, "value": clean[n]}) for n in rules if clean[n] != row[n])
