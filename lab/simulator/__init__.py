"""Runs the real `ha.core` against a simulated etcd, PostgreSQL, guard, network and clocks.

`World` holds the parts and judges them; `schedule` draws faults for it from a seed.
"""
