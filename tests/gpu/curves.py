"""What the checks conclude from lines of metrics."""

import itertools
import statistics

TOLERANCES = {"fp32": 1e-5, "bf16": 2**-6}


def require_close(ours, theirs, keys, precision):
    """Returns the largest relative difference, which must be within the precision's tolerance."""
    largest = 0
    for line, other in zip(ours, theirs, strict=True):
        for key in keys:
            difference = abs(line[key] / other[key] - 1)
            assert difference <= TOLERANCES[precision], f"step {line['step']}: {key} is {line[key]}, not {other[key]}"
            largest = max(largest, difference)
    return largest


def require_same_bits(lines, undisturbed):
    """`lines` may repeat steps. `undisturbed` has each step once, from step 1."""
    for line in lines:
        other = undisturbed[line["step"] - 1]
        for key in ("loss", "grad_norm"):
            assert line[key] == other[key], f"step {line['step']}: {key} is {line[key]}, not {other[key]}"


def require_learning(lines):
    """Returns a description of the loss, which must have fallen by a tenth."""
    first, last = lines[0]["loss"], lines[-1]["loss"]
    found = f"the loss went from {first:.2f} to {last:.2f} in {len(lines)} steps"
    assert last < 0.9 * first, found
    return found


def last_step(lines):
    return max(line["step"] for line in lines)


def seconds_between(lines):
    """Wall-clock time from the end of each step to the end of the next, so nothing between steps is left out."""
    return [later["time"] - earlier["time"] for earlier, later in itertools.pairwise(lines)]


def tokens_per_second(lines, tokens_per_step):
    """Of the median step, leaving out the first third of the steps as warm-up."""
    return tokens_per_step / statistics.median(seconds_between(lines[len(lines) // 3 :]))
