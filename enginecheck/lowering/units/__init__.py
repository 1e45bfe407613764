"""The engine's fixed units.

A unit's `match` reads its fields off a program's nodes, and its `expand` traces the ops that those fields mean. The
lowering trusts only `expand`: a match counts if its expansion is the very node that was traced. So a `match` may be
careless, and what it overlooks is refused instead of being dropped.
"""
