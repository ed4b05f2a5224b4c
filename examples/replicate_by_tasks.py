#!/usr/bin/env python3
"""Replicates a Hive warehouse by running what `txferry tasks` prints, until it has caught up.

    replicate_by_tasks.py --checkpoint sales.json \\
        --source-hive 'beeline -u jdbc:hive2://old:10000 -f /dev/stdin' \\
        --target-hive 'beeline -u jdbc:hive2://new:10000 -f /dev/stdin' \\
        -- --from thrift://old:9083 --policy 'sales.*' \\
        --staging hdfs://old/staging --target-staging hdfs://new/staging

The first call copies everything. If a call fails or is killed, call it again.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--checkpoint", type=Path, required=True, help="the file that says where to go on from")
parser.add_argument("--source-hive", type=shlex.split, required=True, help="runs the HiveQL on its standard input")
parser.add_argument("--target-hive", type=shlex.split, required=True)
parser.add_argument("--distcp", type=shlex.split, default="hadoop distcp")
parser.add_argument("--txferry", default="txferry")
parser.add_argument("flags", nargs="+", help="those of `txferry tasks`, without --after and --max")
args = parser.parse_args()


def hive(command: list[str], statements: list[str]) -> None:
    if statements:
        subprocess.run(command, input="".join(f"{sql};\n" for sql in statements), text=True, check=True)


def run(task: dict[str, Any]) -> None:
    print(task["id"], task["type"], task["object"], flush=True)
    hive(args.source_hive, task["source"])
    for copy in task["copy"]:
        subprocess.run([*args.distcp, copy["from"], copy["to"]], check=True)
    hive(args.target_hive, task["target"])
    hive(args.source_hive, [f"dfs -rm -r -f -skipTrash {copy['from']}" for copy in task["copy"]])


def store(after: int, *, is_begun: bool, is_copied: bool = True) -> None:
    draft = args.checkpoint.with_suffix(".new")
    draft.write_text(json.dumps({"after": after, "is_begun": is_begun, "is_copied": is_copied}))
    draft.replace(args.checkpoint)


def run_batch() -> bool:
    """Returns whether there is more to do."""
    stored = json.loads(args.checkpoint.read_text()) if args.checkpoint.exists() else None
    where = ["--bootstrap"] if stored is None or not stored["is_copied"] else []
    if stored is not None:
        where += ["--after", str(stored["after"])] + ["--again"] * stored["is_begun"]
    listing = subprocess.run([args.txferry, "tasks", *args.flags, *where], stdout=subprocess.PIPE, check=True)
    *tasks, checkpoint = map(json.loads, listing.stdout.splitlines())
    store(stored["after"] if stored else checkpoint["id"], is_begun=True, is_copied="--bootstrap" not in where)
    for task in tasks:
        run(task)
    store(checkpoint["id"], is_begun=False)
    return "--bootstrap" in where or bool(checkpoint["has_more"])


try:
    while run_batch():
        pass
except subprocess.CalledProcessError as error:
    sys.exit(f"{error.cmd[0]} failed; call this again to repeat the batch")
