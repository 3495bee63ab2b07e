"""The plan that a call would run."""

from dataclasses import replace

from matmill import _native
from matmill._call import runtime, triton_launcher
from matmill._call.call import Call
from matmill._plan.plan import Plan
from matmill._plan.problem import problem_of
from matmill._planner import loading, ranking


def explain(call: Call) -> Plan:
    if not runtime.is_native(call):
        return triton_launcher.explain(call)
    signature, empty = _native.signature(call)
    device, problem = signature["device"], problem_of(signature)
    if device != _native.CPU:
        plan = ranking.choose(
            replace(problem, batch=(1, 1), m=1, n=1) if empty else problem, loading.machine_of(device)
        )
        return Plan.of_nothing(plan.backend) if empty else plan
    return Plan.of_nothing("cpu") if empty else Plan("cpu", f"sizes up to {problem}", _native.cpu_plan(call))
