"""Fit a 10-million-row log from disk with the command line, and report the peak memory of that process."""

import csv
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

from experiments import common

ARMS, COLUMNS = 10, 6
# Each model's outcome, where `score` is 0.1 times the arm plus 0.5 times the first column.
OUTCOMES = {"linear": "round(score + random() - 0.5, 3)", "logistic": "(random() < 1 / (1 + exp(-score)))::INT"}


def write_log(path: Path, rows: int, model: str, seed: int) -> None:
    numbers = ", ".join(f"round((random() - 0.5) * sqrt(12), 3) AS x{at}" for at in range(COLUMNS))
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.execute("SELECT setseed(?)", [1 / (seed + 2)])
        connection.execute(
            f"""COPY (
                SELECT * EXCLUDE score, {OUTCOMES[model]} AS y FROM (
                    SELECT *, 0.1 * arm + 0.5 * x0 AS score FROM (
                        SELECT floor(random() * {ARMS})::INT AS arm,
                            ['phone', 'tablet', 'desk'][1 + i % 3] AS device, {numbers}
                        FROM range({rows}) AS rows(i)
            ))) TO $path (FORMAT {path.suffix[1:]})""",
            {"path": str(path)},
        )


def command(*arguments: object) -> tuple[str, float, float]:
    """The output, the seconds and the peak resident gigabytes of one command."""
    start = time.perf_counter()
    line = [sys.executable, "-m", "bayesbandits.cli", *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{line} failed")
    return printed, time.perf_counter() - start, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def main(argv=None):
    parser = common.parser(__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--format", nargs="+", choices=["parquet", "csv"], default=["parquet"])
    parser.add_argument("--model", nargs="+", choices=list(OUTCOMES), default=list(OUTCOMES))
    options = parser.parse_args(argv)
    rows, table = 140_000 if options.quick else options.rows, []
    for form in options.format:
        for model in options.model[:1] if options.quick else options.model:
            with tempfile.TemporaryDirectory() as folder:
                log, state = Path(folder, f"log.{form}"), Path(folder, "agent.db")
                write_log(log, rows, model, options.seed)
                _, seconds, peak = command(
                    "fit", log, "--arm", "arm", "--outcome", "y", "--model", model, "--state", state
                )
                summary = csv.DictReader(io.StringIO(command("summary", state)[0]))
                slopes = [float(row["mean"]) for row in summary if row["parameter"].endswith("x0]")]
                error = max(abs(slope - 0.5) for slope in slopes)
                size = log.stat().st_size / 1e6
            table.append([form, model, f"{rows:,}", f"{size:.0f}", f"{peak:.2f}", f"{seconds:.0f}", f"{error:.4f}"])
    header = ["format", "model", "rows", "file, MB", "peak memory, GB", "seconds", "worst slope error"]
    common.write_table(options.out, "large_log", header, table)


if __name__ == "__main__":
    main()
