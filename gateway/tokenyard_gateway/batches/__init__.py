"""OpenAI's Files and Batch APIs. All that gateways know of a batch is in the `--files` store.

A batch's state is the last entry of its journal, and the store lets only one writer make each
entry. A result counts once an entry names it, and that same entry has the batch's bill so far.
So a result and its charge are made together, and a gateway that has lost a batch can add neither.
Heartbeats only say when to take a batch over: nothing goes wrong if they mislead.

Each module calls only those below it.

api, uploads, views  the routes, and OpenAI's shapes
worker               which batches this gateway runs; heartbeats; expiry
run                  one batch, from checking its file to publishing its results
sending              its requests, through the dispatcher
plan                 their order
input_file, results  lines in and lines out, with no I/O
journal, files       what is stored, and where
records, store       the stored values; the folder or bucket
"""
