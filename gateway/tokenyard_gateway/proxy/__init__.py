"""Takes one request to an engine, and its answer back. Each module calls only those below it.

dispatch        one request: parses it, and offers it to its model, then to each fallback
accounting      records each `Outcome`
exchange        one model's turn: admission, then attempts until there is an `Outcome`
failover        which pod is next after one fails, if any
disaggregation  a prefill pod's part in an exchange (`lora` and `resume` are the other extras)
attempt         one pod's turn: sends an upstream request
relay           moves the engine's stream to the sink
"""
