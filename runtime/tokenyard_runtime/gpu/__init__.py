"""GPU health on one node.

    kernel_log, dcgm, nvml -> signals -> watcher -> open_findings -> agent -> the Node
                                  |                       ^
                                  +---- xid_catalogue ----+----> diagnosis

The parsers, `xid_catalogue` and `open_findings` do no I/O.
`injection` makes the faults of a drill.
"""
