"""Usage as CSV: writing the export, and reading a gateway's."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Iterator

from tokenyard_gateway.tenancy.usage import ROWS_TYPE
from tokenyard_gateway.tenancy.usage.rows import BILL, IDLE, Key, Row, Used, from_lines

_COLUMNS = "day tenant model requests prompt_tokens cached_tokens output_tokens estimated_cost"


def as_csv(rows: Iterable[Row], *, by_key: bool = False) -> str:
    """Runs are summed. What a model's GPUs cost beyond its requests goes to the tenant `IDLE`."""
    sums: dict[tuple[str, ...], Used] = {}
    bills: dict[tuple[str, str], float] = {}
    bases: dict[tuple[str, str], str] = {}
    for run, (day, tenant, model), used in rows:
        tag = run.partition(" ")[2]
        if tenant != BILL:
            sums.setdefault((day, tenant, model, tag * by_key), Used()).add(used)
        elif tag:
            bases[day, model] = tag
        else:
            bills[day, model] = used.cost or 0.0
    for (day, _, name, _), used in sums.items():
        model = name if (day, name) in bills else bases.get((day, name), name)
        if (day, model) in bills:
            bills[day, model] -= used.cost or 0.0
    sums |= {(day, IDLE, it, ""): Used(cost=max(cost, 0.0)) for (day, it), cost in bills.items()}
    page = io.StringIO()
    writer = csv.writer(page)
    writer.writerow(_COLUMNS.split() + ["key"] * by_key)
    for (*names, api_key), used in sorted(sums.items(), key=lambda each: each[0]):
        counts = used.requests, used.prompt_tokens, used.cached_tokens, used.output_tokens
        cost = "" if used.cost is None else f"{used.cost:.6f}"
        cells = [*map(_inert, names), *(max(count, 0) for count in counts), cost]
        writer.writerow(cells + [_inert(api_key)] * by_key)
    return page.getvalue()


def from_export(page: bytes, content_type: str, gateway: str) -> list[Row]:
    """CSV names no runs, so its rows count as one, named for the gateway. Raises ValueError."""
    if content_type == ROWS_TYPE:
        return from_lines(page)
    return [(gateway, key, used) for key, used in _from_csv(page.decode())]


def _from_csv(page: str) -> Iterator[tuple[Key, Used]]:
    for day, tenant, model, *counts, cost in list(csv.reader(io.StringIO(page)))[1:]:
        requests, prompt, cached, output = map(int, counts)
        used = Used(requests, prompt, cached, output, float(cost) if cost else None)
        yield (day, tenant, model), used


def _inert(text: str) -> str:
    """Some spreadsheets also start a cell after a semicolon, a tab or a line break."""
    out, may_start_cell = [], True
    for character in text:
        if may_start_cell and unicodedata.normalize("NFKC", character) in ("=", "+", "-", "@"):
            out.append("'")
        out.append(character if character.isprintable() else " ")
        is_blank = character in ' "' or not character.isprintable()
        may_start_cell = character in ",;" or (may_start_cell and is_blank)
    return "".join(out)
