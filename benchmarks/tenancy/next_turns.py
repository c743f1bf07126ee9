"""Who is refused when coding agents overload a fleet: next turns, or new sessions. Simulated.

    python -m benchmarks.tenancy.next_turns

A next turn follows the latest request of its session that was let in. Its refusal is *undercut* if
a new session was let in, at any gateway, from half a second before it until its client tries again.
"""

from bisect import bisect_left
from dataclasses import dataclass

from tokenyard_lab.report import SLO
from tokenyard_lab.simulator import History, Scenario, parse_fleet, simulate
from tokenyard_lab.traces import Trace, coding

TARGETS = SLO(ttft_s=2.0, tpot_s=0.05)
_FLEET = "2xH100"
_RATES_PER_S = (2.3, 3.0)
"""About one and a half times what the fleet can serve in time, and twice."""
_SECONDS = 600
_BEFORE_S, _RETRY_AFTER_S = 0.5, 5.0


@dataclass
class Refusals:
    next_turns: int = 0
    undercut: int = 0
    new_sessions: int = 0
    sessions_let_in: int = 0


def refusals(trace: Trace, history: History) -> Refusals:
    latest_served: dict[str | None, int] = {}
    counts, let_in_at, refused_at = Refusals(), [], []
    for at_s, number, is_placed in history.decided:
        session = trace.requests[number].session
        latest = latest_served.get(session)
        if latest is None and is_placed:
            latest_served[session] = number
            let_in_at.append(at_s)
        elif latest is None:
            counts.new_sessions += 1
        elif number < latest:
            continue  # A trace that waits for no answers retries turns that have been overtaken.
        elif is_placed:
            latest_served[session] = number
        else:
            refused_at.append(at_s)
    counts.next_turns, counts.sessions_let_in = len(refused_at), len(let_in_at)
    counts.undercut = sum(
        bisect_left(let_in_at, at_s - _BEFORE_S) < bisect_left(let_in_at, at_s + _RETRY_AFTER_S)
        for at_s in refused_at
    )
    return counts


def main() -> None:
    fleet = parse_fleet(_FLEET)
    print(f"Simulated: coding on {_FLEET}")
    for rate_per_s in _RATES_PER_S:
        trace = coding.generate(int(rate_per_s * _SECONDS), 0, rate_per_s)
        for gateways in 1, 3:
            history = simulate(trace, Scenario(fleet, TARGETS, gateways=gateways))
            counts, outcomes = refusals(trace, history), history.outcomes
            in_time = sum(each.meets(TARGETS) for each in outcomes) / len(outcomes)
            unanswered = sum(each.status != "ok" for each in outcomes) / len(outcomes)
            print(
                f"{rate_per_s:g}/s, {gateways} gateway(s): {counts.next_turns} next turns refused, "
                f"{counts.undercut} undercut; {counts.new_sessions} of new sessions, "
                f"{counts.sessions_let_in} let in; {in_time:.1%} in time, "
                f"{unanswered:.1%} unanswered",
                flush=True,
            )


if __name__ == "__main__":
    main()
