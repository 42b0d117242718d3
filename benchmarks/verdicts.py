"""Does `check` pass the quantised models that still do their task, and fail those that do not?

    python benchmarks/verdicts.py MODELS [--set SET] [--only TEXT]

MODELS is the folder that builders/quantized_networks.py wrote, with the truth that it measured. Each variant is checked
against its float model on the real inputs. One that is "same" is also checked with no inputs, and must pass both times;
one that is "broken" must not pass; one "between" is listed and not scored.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

import tensorkind as tk


def variants(folder):
    for path in sorted(folder.glob("*/truth.json")):
        for name, measured in json.loads(path.read_text()).items():
            yield f"{path.parent.name}/{name}", path.with_name(f"{name}.onnx"), measured


def outcome_of(truth, verdict, passes):
    if truth == "same":
        return "right" if passes else "FALSE ALARM"
    if truth == "broken":
        return "FALSE PASS" if passes else "right" if verdict in ("differ", "lossy") else "undecided"
    return "not scored"


def run_check(path, inputs):
    """The verdict, and whether it is a pass."""
    try:
        report = tk.check(path.with_name("float.onnx"), path, inputs=inputs)
    except tk.Error as error:
        return f"error: {' '.join(str(error).split())}", False
    return str(report.verdict), report.ok


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--set", choices=("development", "held-out", "reserve"), default="development")
    parser.add_argument("--only", action="append", help="the NETWORK/VARIANT names that hold this; may be repeated")
    arguments = parser.parse_args()
    outcomes = Counter()
    print(
        "| Variant | Measure | Float | Variant's | Truth | Inputs | Verdict | Seconds | Outcome |\n" + "|---" * 9 + "|"
    )
    for name, path, measured in variants(arguments.models / arguments.set):
        if arguments.only and not any(text in name for text in arguments.only):
            continue
        truth, real = measured["truth"], path.with_name("inputs.npz")
        for inputs in (real, None) if truth == "same" else (real,):
            start = time.perf_counter()
            verdict, passes = run_check(path, inputs)
            outcome = outcome_of(truth, verdict, passes)
            outcomes[truth, outcome] += 1
            scores = (f"{measured[side]:.4g}" for side in ("reference", "candidate"))
            cells = [name, measured["measure"], *scores, truth, "real" if inputs else "generated", verdict]
            print("|", " | ".join([*cells, f"{time.perf_counter() - start:.1f}", outcome]), "|", flush=True)
    if not outcomes:
        raise SystemExit(f"No variants were found in {arguments.models / arguments.set}.")
    broken, same = (sum(count for (truth, _), count in outcomes.items() if truth == t) for t in ("broken", "same"))
    print(
        f"\n{arguments.set}: {outcomes['broken', 'FALSE PASS']} false passes and {outcomes['broken', 'undecided']}",
        f"undecided in {broken} checks of broken variants;",
        f"{outcomes['same', 'FALSE ALARM']} false alarms in {same} checks of sound ones.",
    )


if __name__ == "__main__":
    main()
