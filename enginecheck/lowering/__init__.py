"""Graph -> Plan: find the engine's units in a program, and hold what they need against a target."""

from enginecheck.lowering.plan import Plan, Step, lower
from enginecheck.lowering.target import Target, TargetError, load_target

__all__ = ["Plan", "Step", "Target", "TargetError", "load_target", "lower"]
