"""Checkpoint -> Graph, Plan and findings, whatever the target; waivers; fit."""
