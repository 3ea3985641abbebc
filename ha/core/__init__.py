"""Every decision of the agent, with no I/O and no clock.

A driver (the runtime, or the lab's simulator) keeps one `State` from `begin`. It passes each
event to `observe`, each member's request to the matching function of `promises`, then calls
`decide` and carries out the actions of the `Turn` that it returns.
"""
