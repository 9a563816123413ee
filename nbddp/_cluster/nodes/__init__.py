"""Ranks on other machines, whatever kind of cluster those belong to.

    kernel: NodeRanks ── Node ── Stream ══ ssh, srun or a Ray actor ══ Stream ── Agent ── LocalRanks ── fork server

A kind of cluster only says how to start a Python on a node, and gives that process's standard input and output.
"""
